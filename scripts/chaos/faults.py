"""The faults. Each first aims, which takes time, and returns the blow; or None if there is no victim.

A blow returns whether it has struck.
"""

import errno
import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil
from chaos import promises

from launcher.shared import jsonlines


class Fault(NamedTuple):
    aim: Callable
    weight: float  # lower for those that lose the fork server, as its imports cost most of a soak's time


def _victims(trial, role):
    """Only among the descendants of the supervisor that this trial started."""
    supervisor = psutil.Process(trial.supervisor.pid)
    if role == "supervisor":
        return [supervisor]
    words = {}
    for one in supervisor.children(recursive=True):
        with suppress(psutil.Error):
            words[one] = " ".join(one.cmdline())
    words = {one: text for one, text in words.items() if "node/reaper.py" not in text}
    if role == "fork server":
        return [one for one, text in words.items() if "warm/boot.py" in text][:1]
    # In a warm start the processes with these commands are clients, and the real ones are the server's forks.
    agents = [one for one, text in words.items() if "torch.distributed.run" in text]
    scripts = [one for one, text in words.items() if str(trial.kind.command[0]) in text and one not in agents]
    cold = [one for one, text in words.items() if "client.main" not in text]
    if role == "agent":
        return [one.parent() for one in scripts[:1]] or [one for one in agents if one in cold]
    events = [jsonlines.read(trial.attempt().rank(rank, "events")) for rank in range(trial.kind.ranks)]
    pids = {own[0]["pid"] for own in events if own}
    return [one for one in words if one.pid in pids] or [one for one in scripts if one in cold]


def _signal(role, number):
    def aim(trial):
        def blow():
            with suppress(psutil.Error):
                is_stopped = victim.status() == psutil.STATUS_STOPPED
                if victim.status() == psutil.STATUS_ZOMBIE or (is_stopped and number == signal.SIGSTOP):
                    return False
                victim.send_signal(number)
                if (role, number) == ("supervisor", signal.SIGSTOP):  # nobody else is there to notice
                    time.sleep(trial.random.uniform(0.5, 6))
                    victim.resume()
                elif role == "supervisor":
                    trial.supervisor.wait()
                return True
            return False

        with suppress(psutil.Error, IndexError):
            victim = trial.random.choice(_victims(trial, role))
            return blow
        return None

    return aim


def _truncate(files, word=None):
    """The damage, and a kill so that the file is needed. Between two attempts it is needed anyway."""

    def aim(trial):
        kill = _signal("rank", signal.SIGKILL)(trial)

        def blow():
            with suppress(FileNotFoundError, IndexError, ValueError):
                path = trial.random.choice(files(trial))
                size = trial.random.randrange(path.stat().st_size)
                if word:
                    trial.log(word)
                os.truncate(path, size)
                if kill:
                    kill()
                return True
            return False

        return blow

    return aim


def _checkpoint_files(trial):
    step = promises.latest_save(trial.history)
    return sorted(trial.launch.out.glob(trial.kind.checkpoint.format(step=step)))


def _autosave_files(trial):
    newest = max(trial.folder.autosaves.glob("stage-*/rank-0.json")).parent
    return sorted(newest.iterdir())


def fill_disk(trial):
    def blow():
        trial.log("filled")
        filler, is_full = trial.disk / "filler", False
        with filler.open("ab", buffering=0) as file:
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(trial.disk).free - 2**21)
            try:
                while file.write(bytes(4096)):
                    pass
            except OSError as error:
                is_full = error.errno == errno.ENOSPC
        time.sleep(trial.random.uniform(0.3, 3))
        filler.unlink()
        return is_full

    return blow


def tear_ledger(trial):
    """The supervisor dies in the middle of a line."""

    def blow():
        if not kill():
            return False
        line = trial.folder.ledger.read_bytes().splitlines()[-1]
        with trial.folder.ledger.open("ab") as file:
            file.write(line[: trial.random.randrange(1, max(2, len(line)))])
        return True

    kill = _signal("supervisor", signal.SIGKILL)(trial)
    return kill and blow


FAULTS = {
    "SIGKILL rank": Fault(_signal("rank", signal.SIGKILL), 3),
    "SIGSTOP rank": Fault(_signal("rank", signal.SIGSTOP), 3),
    "SIGKILL agent": Fault(_signal("agent", signal.SIGKILL), 5),
    "SIGSTOP agent": Fault(_signal("agent", signal.SIGSTOP), 4),
    "SIGKILL fork server": Fault(_signal("fork server", signal.SIGKILL), 1.3),
    "SIGSTOP fork server": Fault(_signal("fork server", signal.SIGSTOP), 1.3),
    "SIGKILL supervisor": Fault(_signal("supervisor", signal.SIGKILL), 1),
    "SIGSTOP supervisor": Fault(_signal("supervisor", signal.SIGSTOP), 2),
    "truncated checkpoint": Fault(_truncate(_checkpoint_files, "truncated"), 3),
    "truncated autosave": Fault(_truncate(_autosave_files), 1.5),
    "full disk": Fault(fill_disk, 2.5),
    "torn ledger": Fault(tear_ledger, 1),
}
