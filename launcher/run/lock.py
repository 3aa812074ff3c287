"""Keeps a second supervisor off a run."""

import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import psutil

from launcher.run.ledger import read_run
from launcher.run.status_check import is_alive, state_of
from launcher.shared import jsonlines
from launcher.shared.paths import RunFolder
from launcher.util.errors import UsageError

SIGNING = 0.2  # seconds between taking the lock and writing one's name into it


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Hold the run's lock, or raise UsageError.

    The kernel releases it when the holder dies. NFS 3 keeps a dead node's lock until that node is back, so a
    lock whose holder is known to be dead is replaced.
    """
    file = _take(folder)
    if file is None and _is_orphaned(folder):
        folder.lock.unlink(missing_ok=True)  # the lock is on the file, and not on its name
        file = _take(folder)
    if file is None:
        raise UsageError(
            f"{folder.path} is running already. `launch stop` ends it; another run_dir starts a new run."
        )
    with file:
        yield


def _take(folder: RunFolder) -> IO[bytes] | None:
    file = folder.lock.open("ab", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # Lustre without its flock option, for one: `launch` checks the ledger's supervisor too.
    process = [socket.gethostname(), os.getpid(), psutil.Process().create_time()]
    with suppress(OSError):
        file.truncate(0)
        file.write(json.dumps({"process": process, **_job()}).encode())
    return file


def _job() -> dict[str, str | None]:
    return {"job": os.environ.get("SLURM_JOB_ID"), "restart": os.environ.get("SLURM_RESTART_COUNT", "0")}


def _is_orphaned(folder: RunFolder) -> bool:
    time.sleep(SIGNING)
    ours, run = _job(), read_run(folder)
    for holder in jsonlines.read(folder.lock):
        if (alive := is_alive(*holder["process"])) is not None:
            return not alive
        if ours["job"] and holder["job"] == ours["job"]:
            return bool(holder["restart"] != ours["restart"])
    # Its holder is on another machine, or of the first release, which wrote no name into the lock.
    is_requeued = ours["restart"] != "0" and not jsonlines.read(folder.lock)
    return is_requeued or (bool(run.records) and state_of(folder, run) != "running")
