"""A job as it was at submission, and its file in the run folder."""

import hashlib
import inspect
import os
import pickle
import sys
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from launcher.hydra_plugin import pickling
from launcher.shared.fileio import write_atomically
from launcher.slurm import allocation

_submitted: Counter[str] = Counter()  # by this process, to each folder


@dataclass
class FrozenJob:
    """Queued jobs hold it pickled, so neither its module nor its fields can be renamed."""

    config: DictConfig  # composed, with its interpolations still to be resolved
    context: HydraContext
    now: datetime  # for `${now:…}`, which must not name another folder after a restart
    function_name: str
    arguments: list[str]  # those that Hydra parsed at submission, which `config` reflects already
    # These two are set only if there is no script to run again.
    function: TaskFunction | None = None
    singletons: Any = None  # Hydra's global state, with the custom resolvers

    def save(self, file: Path) -> None:
        body = pickling.dumps(self, shares_main=self.function is None)
        file.parent.mkdir(parents=True, exist_ok=True)
        # A configuration may hold tokens, so only the owner may read it.
        write_atomically(file, pickle.dumps(sys.path if self.function else []) + body, mode=0o600)


def file_name(words: list[str], folder: str) -> str:
    """A new name at each submission, so that a folder's earlier run never passes for this experiment.

    But when SLURM requeues the user's batch script, a job with the same `words` must find its run again.
    """
    if allocation.runs_batch_script() and (job_id := allocation.job_id()):
        _submitted[folder] += 1
        source = ascii([job_id, words, _submitted[folder]]).encode()
        name = f"job-{hashlib.sha256(source).hexdigest()[:8]}.pickle"
        if allocation.number("SLURM_RESTART_COUNT") or not Path(folder, name).exists():
            return name
    return f"job-{os.urandom(4).hex()}.pickle"


def load(file: Path) -> FrozenJob:
    with file.open("rb") as stream:
        sys.path[:0] = [folder for folder in pickle.load(stream) if folder not in sys.path]
        return pickle.load(stream)


def function_name(function: TaskFunction) -> str:
    function = inspect.unwrap(function)
    return getattr(function, "__name__", type(function).__name__)
