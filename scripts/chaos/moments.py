"""The moments at which faults strike. A fault counts only if its moment was seen just before the blow."""

import time
from collections.abc import Callable
from typing import NamedTuple

from launcher.shared import jsonlines
from launcher.shared.heartbeat import Beat, read_beat
from launcher.shared.loss_curve import read_losses


class Moment(NamedTuple):
    approach: Callable  # waits until the victim can be chosen
    watch: Callable  # returns a quick test of whether the moment is now, which answers None once it is past
    patience: float = 0.0  # seconds for which to poll that test


def _step(attempt):
    beat = read_beat(attempt.rank(0, "beat"))
    if beat is None:  # a heartbeat stays on its node
        return max((step for step, _ in read_losses(attempt.losses, slice(-1, None))), default=0)
    return beat.step if beat.first_step_time else 0


def _is_dry(attempt):
    kinds = [line["kind"] for line in jsonlines.read(attempt.rank(0, "events"))]
    return kinds.count("fast_forward") > kinds.count("landed")


def some_steps(trial):
    """Waits until one attempt has made a few real steps, and so is neither dead nor stuck."""
    steps, first = trial.random.randint(3, 15), {}

    def has_made_them():
        attempt = trial.attempt()
        if not (step := _step(attempt)) or (attempt.path not in first and _is_dry(attempt)):
            return False
        return step >= first.setdefault(attempt.path, step) + steps

    trial.until(has_made_them, interval=0.03)


def _training(trial):
    return lambda: not trial.is_between_attempts() and _step(trial.attempt())


def _saving(trial):
    path = trial.attempt().rank(0, "beat")
    return lambda: (read_beat(path) or Beat()).saving


def _autosaving(trial):
    """Between the first file of an autosave and rank 0's receipt."""
    folder = trial.folder.autosaves
    before = set(folder.glob("stage-*"))
    return lambda: any(not (new / "rank-0.json").exists() for new in set(folder.glob("stage-*")) - before)


def has_failed(trial, attempt):
    """Waits to see whether the attempt ends over a fault, or goes on."""
    goal = _step(attempt) + 8
    trial.until(lambda: trial.is_after(attempt) or _step(attempt) >= goal, interval=0.004)
    return trial.is_after(attempt) or trial.supervisor.poll() is not None


def _next_attempt(trial):
    trial.until(lambda: trial.run().last and not trial.run().last.finished, interval=0.004)


def _into_start_up(trial):
    """A warm start takes a fraction of a second, and a cold one several."""
    _next_attempt(trial)
    trial.until(lambda: _step(trial.attempt()), seconds=0.01 * 200 ** trial.random.random(), interval=0.01)


def _starting(trial):
    return lambda: not trial.is_between_attempts() and not _step(trial.attempt())


def _first_step(trial):
    _next_attempt(trial)
    attempt = trial.attempt()
    trial.until(lambda: _step(attempt) or trial.is_after(attempt), interval=0.004)


def _fast_forwarding(trial):
    """It begins within two real steps, if there is an autosave to go to."""
    attempt = trial.attempt()
    limit = _step(attempt) + 2

    def is_now():
        if trial.is_after(attempt):
            return None
        return _is_dry(attempt) or (None if _step(attempt) > limit else False)

    return is_now


MOMENTS = {
    "training": Moment(some_steps, _training),
    "save": Moment(some_steps, _saving, patience=2),
    "autosave": Moment(some_steps, _autosaving, patience=2),
    "restart": Moment(lambda trial: None, lambda trial: trial.is_between_attempts),
    "start-up": Moment(_into_start_up, _starting),
    "fast-forward": Moment(_first_step, _fast_forwarding, patience=2),
}
IN_TRAINING = {"training": 2, "save": 4, "autosave": 2}  # weights; not every trainer saves
AFTER_A_FAILURE = {"restart": 0.5, "start-up": 0.35, "fast-forward": 0.5}  # in order, each with its chance


def await_moment(trial, moment):
    is_now, deadline = moment.watch(trial), time.monotonic() + moment.patience
    while not (answer := is_now()):
        if answer is None or time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True
