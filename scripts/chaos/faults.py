"""The faults, and the moments at which they strike. A fault returns whether it found its victim."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from launcher.shared import jsonlines
from launcher.shared.heartbeat import read_beat
from launcher.shared.loss_curve import read_losses
from launcher.shared.paths import RunFolder


def _attempt(trial):
    return RunFolder(trial.launch.run_dir).attempt(len(trial.launch.run().attempts))


def _step(trial):
    beat = read_beat(_attempt(trial).rank(0, "beat"))
    if beat is None:  # a heartbeat stays on its node
        return max((step for step, _ in read_losses(_attempt(trial).losses, slice(-1, None))), default=0)
    return beat.step if beat.first_step_time else 0


def start_up(trial):
    time.sleep(trial.random.uniform(0.1, 2.5))


def training(trial):
    steps = trial.random.randint(1, 25)
    trial.until(lambda: _step(trial))
    goal = _step(trial) + steps
    trial.until(lambda: _step(trial) >= goal)


def save(trial):
    trial.until(lambda: _step(trial))
    beat = _attempt(trial).rank(0, "beat")
    trial.until(lambda: (now := read_beat(beat)) and now.saving, seconds=2, interval=0.0005)


def restart(trial):
    """Between two attempts, where the last fault or the trainer's own NaN brings that about soon."""
    trial.until(lambda: (last := trial.launch.run().last) and last.finished, seconds=8, interval=0.002)
    time.sleep(trial.random.uniform(0, 0.05))


def autosave(trial):
    """Between the first file of an autosave and its last."""
    folder = RunFolder(trial.launch.run_dir).autosaves
    trial.until(lambda: _step(trial))
    before = set(folder.glob("stage-*"))
    trial.until(lambda: set(folder.glob("stage-*")) - before, seconds=3, interval=0.0005)


def fast_forward(trial):
    """A kill brings one about. False if it is over before we see it, or there is no autosave to go to."""

    def is_under_way():
        kinds = [line["kind"] for line in jsonlines.read(attempt.rank(0, "events"))]
        return kinds.count("fast_forward") > kinds.count("landed")

    training(trial)
    attempt = RunFolder(trial.launch.run_dir).attempt(len(trial.launch.run().attempts) + 1)
    _signal("rank", signal.SIGKILL)(trial)
    trial.until(is_under_way, seconds=15, interval=0.001)
    return is_under_way()


MOMENTS = [start_up, training, training, save, restart, autosave, fast_forward]


def _victims(trial, role):
    """Only among the descendants of the supervisor that this trial started."""
    supervisor = psutil.Process(trial.supervisor.pid)
    if role == "supervisor":
        return [supervisor]
    family = supervisor.children(recursive=True)
    if role == "fork server":
        named = [one for one in family if "warm/boot.py" in " ".join(one.cmdline()[:3])]
        return named[:1]
    events = [event for rank in (0, 1) for event in jsonlines.read(_attempt(trial).rank(rank, "events"))]
    ranks = [one for one in family if one.pid in {event["pid"] for event in events}]
    if role == "rank":
        return ranks
    return [one for one in family if "torch.distributed.run" in one.cmdline()[:3]] or [
        rank.parent() for rank in ranks
    ]


def _signal(role, number):
    def fault(trial):
        with suppress(psutil.Error, IndexError):
            victim = trial.random.choice(_victims(trial, role))
            victim.send_signal(number)
            if (role, number) == ("supervisor", signal.SIGSTOP):  # nobody else is there to notice
                time.sleep(trial.random.uniform(0.5, 6))
                victim.resume()
            elif role == "supervisor":
                trial.supervisor.wait()
            return True
        return False

    return fault


def truncate(trial):
    """The damage, and a kill so that the file is needed."""
    path = trial.launch.out / "last.pt"
    if not path.exists():
        return False
    trial.log("truncated")
    with suppress(FileNotFoundError):
        os.truncate(path, trial.random.randrange(max(1, path.stat().st_size)))
    _signal("rank", signal.SIGKILL)(trial)
    return True


def fill_disk(trial):
    if not trial.disk:
        return False
    trial.log("filled")
    filler = trial.disk / "filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4096"], capture_output=True)
    time.sleep(trial.random.uniform(0.3, 3))
    filler.unlink(missing_ok=True)
    return True


def tear_ledger(trial):
    """The supervisor dies in the middle of a line."""
    if not _signal("supervisor", signal.SIGKILL)(trial):
        return False
    ledger = RunFolder(trial.launch.run_dir).ledger
    line = ledger.read_bytes().splitlines()[-1]
    with ledger.open("ab") as file:
        file.write(line[: trial.random.randrange(1, len(line))])
    return True


FAULTS = {
    **{
        f"{number.name} {role}": _signal(role, number)
        for role in ("rank", "agent", "fork server", "supervisor")
        for number in (signal.SIGKILL, signal.SIGSTOP)
    },
    "truncated checkpoint": truncate,
    "full disk": fill_disk,
    "torn ledger": tear_ledger,
}
