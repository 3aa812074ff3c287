"""The moments at which faults strike. A fault counts only if its moment was seen just before the blow."""

import time
from collections.abc import Callable
from typing import NamedTuple

from launcher.shared import jsonlines
from launcher.shared.heartbeat import Beat, read_beat
from launcher.shared.loss_curve import read_losses


class Moment(NamedTuple):
    approach: Callable  # waits until the victim can be chosen
    watch: Callable  # returns a test of whether the moment is now, which is quick enough to poll
    patience: float = 0.0  # seconds for which to poll it
    follows_a_failure: bool = False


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


def _end_of_attempt(trial):
    number = trial.last_struck
    trial.until(lambda: trial.is_between_attempts() or len(trial.run().attempts) > number, interval=0.002)


def _next_attempt(trial):
    number = trial.last_struck
    trial.until(lambda: len(trial.run().attempts) > number, interval=0.005)


def _into_start_up(trial):
    """A warm start takes a fraction of a second, and a cold one several."""
    _next_attempt(trial)
    trial.until(lambda: _step(trial.attempt()), seconds=0.02 * 100 ** trial.random.random(), interval=0.01)


def _starting(trial):
    return lambda: not trial.is_between_attempts() and not _step(trial.attempt())


def _into_fast_forward(trial):
    _next_attempt(trial)
    attempt, first = trial.attempt(), []

    def is_decided():
        if step := _step(attempt):
            first.append(step)
        return _is_dry(attempt) or step > min(first, default=0) + 3 or trial.is_after(attempt)

    trial.until(is_decided, interval=0.004)


def _fast_forwarding(trial):
    return lambda: not trial.is_between_attempts() and _is_dry(trial.attempt())


MOMENTS = {
    "start-up": Moment(_into_start_up, _starting, follows_a_failure=True),
    "training": Moment(some_steps, _training),
    "save": Moment(some_steps, _saving, patience=2),
    "autosave": Moment(some_steps, _autosaving, patience=2),
    "restart": Moment(_end_of_attempt, lambda trial: trial.is_between_attempts, follows_a_failure=True),
    "fast-forward": Moment(_into_fast_forward, _fast_forwarding, follows_a_failure=True),
}


def await_moment(trial, moment):
    is_now, deadline = moment.watch(trial), time.monotonic() + moment.patience
    while not is_now():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True
