"""Runs a job, bare or under `launch`, and reads what the ledger and the job itself say of it."""

import json
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_check.machine import Machine

from launcher.run.ledger import read_run
from launcher.run.records import Finished
from launcher.run.replay import Run
from launcher.shared.paths import RunFolder
from launcher.supervisor.node.process_tree import ProcessTree

JOBS = Path(__file__).with_name("jobs")
PATIENCE = 240  # seconds for one run
# These would start the runs elsewhere, or cure a fault before it has shown.
_HIDDEN = ("SLURM_", "PET_", "TORCHELASTIC_", "MASTER_", "CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY")
_HIDDEN += ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_HIDDEN += ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")

Seen = dict[str, Any]  # what a job has written of itself


class Failed(Exception):
    """A check has seen something other than it should."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


@dataclass
class Launched:
    """A run that has ended."""

    folder: Path
    exit_code: int
    run: Run

    @property
    def classes(self) -> list[str | None]:
        return [attempt.diagnosis and attempt.diagnosis.cls for attempt in self.run.attempts]

    @property
    def history(self) -> str:
        """Such as `nan_loss at step 27 -> finished with bf16`."""
        return " -> ".join(
            (f"{end.diagnosis.cls} at step {end.step or 0}" if end.diagnosis else "finished")
            + (f" with {' and '.join(end.applied)}" if end.applied else "")
            for end in self.ends
        )

    @property
    def ends(self) -> list[Finished]:
        return [attempt.finished for attempt in self.run.attempts if attempt.finished]

    def printed(self, number: int, stream: str) -> str:
        paths = sorted(RunFolder(self.folder / "run").attempt(number).path.glob(f"*.{stream}"))
        return "".join(path.read_text(errors="replace") for path in paths)

    def finished(self, after: str | None = None, remedy: str | None = None) -> Seen:
        """What the job saw, given that the run ended well, after failures of one class and by this remedy."""
        failure = self.ends[-1].diagnosis
        require(self.exit_code == 0, f"{self.history}, and the run stopped: {failure and failure.summary}")
        expected = f"expected {after or 'no failure'} and {remedy or 'no remedy'}, but saw: {self.history}"
        require(set(self.classes) == {after, None}, expected)
        require(self.ends[-1].applied == ([remedy] if remedy else []), expected)
        require(not self.run.doubts, f"{self.history}, with a doubt: {' '.join(self.run.doubts)}")
        return _seen(self.folder)

    def stopped(self, *classes: str) -> None:
        is_expected = self.exit_code == 1 and self.classes == list(classes)
        require(is_expected, f"expected a stop after {' and '.join(classes)}, but saw: {self.history}")


class Runner:
    """Starts the jobs, each in a folder of its own. `overrides` are added to every launch."""

    def __init__(self, machine: Machine, root: Path, overrides: list[str]) -> None:
        self.machine, self.root, self.overrides = machine, root, overrides
        self.folder = root  # of the check that is under way
        self._bare: dict[tuple[str, int], Seen] = {}
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN)} | {
            "GPU_CHECK_DEVICE": "cuda" if machine.gpu else "cpu",
            "OMP_NUM_THREADS": "1",
            # The user's own settings might submit these runs, and `launch status` would list them.
            "XDG_CONFIG_HOME": str(root / "config"),
            "XDG_STATE_HOME": str(root / "state"),
        }
        if not machine.gpu:
            self._env["CUDA_VISIBLE_DEVICES"] = ""

    def bare(self, job: str, ranks: int = 0) -> Seen:
        """What the job sees without the launcher. Checks that ask for the same job share one run."""
        if (job, ranks) not in self._bare:
            folder = self.folder / "bare"
            code = self._execute(_command(job, ranks), folder)
            require(code == 0, f"the job fails without the launcher too: {_last_line(folder)}")
            self._bare[job, ranks] = _seen(folder)
        return self._bare[job, ranks]

    def launch(self, job: str, *overrides: str, ranks: int = 0) -> Launched:
        folder = self.folder / "launched"
        keys = ["run_dir=run", "policy.backoff=0", *overrides, *self.overrides]
        code = self._execute([sys.executable, "-m", "launcher", *keys, "--", *_command(job, ranks)], folder)
        launched = Launched(folder, code, read_run(RunFolder(folder / "run")))
        require(launched.ends, f"no attempt was made: {_last_line(folder)}")
        return launched

    def _execute(self, argv: list[str], folder: Path) -> int:
        folder.mkdir(parents=True)
        ended, output = threading.Event(), folder / "output.txt"
        tree = ProcessTree(argv, self._env, folder, output, output, on_exit=ended.set)
        try:
            require(ended.wait(PATIENCE), f"the {folder.name} job had not ended after {PATIENCE} s")
            return int(tree.exit_code or 0)
        finally:
            tree.end()


def _command(job: str, ranks: int) -> list[str]:
    """`job` is a script in `jobs/` and its options."""
    script, *options = job.split()
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    return [sys.executable, *torchrun, str(JOBS / script), *options]


def _seen(folder: Path) -> Seen:
    require((folder / "seen.json").exists(), f"the {folder.name} job exited 0 before its end")
    return json.loads((folder / "seen.json").read_text())


def _last_line(folder: Path) -> str:
    lines = (folder / "output.txt").read_text(errors="replace").strip().splitlines() or ["no output"]
    return next((line for line in reversed(lines) if "Error: " in line), lines[-1])[:300]
