"""Runs the real `launch` command in a folder and a home of its own."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from launcher.run.ledger import read_run
from launcher.shared.paths import RunFolder
from launcher.shared.variables import STACK_SIGNAL
from launcher.supervisor.node import process_tree

ROOT = Path(__file__).resolve().parents[1]
TRAINERS = ROOT / "tests" / "trainers"
STARTUP = ROOT / "tests" / "startup"
TOY = TRAINERS / "toy.py"
# The trainer's interpreter, which may be another environment with another torch.
PYTHON = os.environ.get("LAUNCHER_TEST_PYTHON", sys.executable)
OVERRIDES = os.environ.get("LAUNCHER_TEST_OVERRIDES", "").split()
PATIENCE = 240


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


class Launch:
    def __init__(self, folder):
        self.cwd = Path(folder)
        self.run_dir = self.cwd / "run"
        self.out = self.cwd / "out"
        self.log = self.cwd / "launch.log"
        home = self.cwd / "home"
        home.mkdir(parents=True, exist_ok=True)
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "PYTEST_"))},
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
            "STARTED_BY_TEST": str(self.cwd),
        }
        self.client = []  # words before `launch`, if a call is waited for and so needs no process of its own
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()

    def __call__(self, *arguments, check=None, input=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [*self.client, *self._argv(arguments)]
        with subprocess.Popen(
            argv, cwd=self.cwd, env=self.env, text=True, errors="replace", **pipes
        ) as process:
            try:
                out, err = process.communicate(input or "", timeout=PATIENCE + 100)
            except subprocess.TimeoutExpired as hung:
                said = b"".join((stream or b"")[-4000:] for stream in (hung.stdout, hung.stderr))
                raise AssertionError(f"{said.decode(errors='replace')}\n{self._whereabouts()}") from hung
            finally:
                process.kill()
        result = Result(process.returncode, out, err)
        print(result.text[-20000:])  # shown when a test fails
        assert check is None or result.code == check, f"exit status {result.code}:\n{result.text[-6000:]}"
        return result

    def _whereabouts(self):
        """Each process's state and the ranks' stacks, as pytest soon deletes a test's folder."""
        processes = self.processes()
        lines = [str(process) for process in processes]
        process_tree.send(processes, STACK_SIGNAL)
        time.sleep(2)
        lines += [f"{path}:\n{path.read_text()}" for path in sorted(self.run_dir.glob("attempts/*/*.stack"))]
        return "\n".join(lines)

    def training(self, *overrides, command):
        """The arguments that run `command` in this test's run_dir."""
        python = [] if sys.executable == PYTHON else [f"python={PYTHON}"]
        ours = [f"run_dir={self.run_dir}", "policy.backoff=0.05", *python, *OVERRIDES]
        return [*ours, *overrides, "--", *command]

    def train(self, *overrides, command, check=None):
        return self(*self.training(*overrides, command=command), check=check)

    def unpack(self, fixture, python=PYTHON):
        """Puts a stored run of the toy trainer into this test's folder, as if it had been made here."""
        shutil.copytree(ROOT / "tests" / "fixtures" / fixture, self.cwd, dirs_exist_ok=True)
        shutil.copy(TOY, self.cwd / "train.py")
        for path in self.run_dir.rglob("*"):
            with suppress(IsADirectoryError, UnicodeDecodeError):
                if "/project" in (text := path.read_text()):
                    path.write_text(
                        text.replace("/project", str(self.cwd)).replace("/env/bin/python", python)
                    )

    def start(self, *arguments, command=None):
        """In the background, with its output in `self.log`. With a command, it is like `train`."""
        argv = self._argv(self.training(*arguments, command=command) if command else arguments)
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                argv, cwd=self.cwd, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._started.append(process)
        return process

    def wait_for(self, condition):
        """Gives up as soon as the latest `start` has ended."""
        wait_for(lambda: self._started[-1].poll() is not None or condition())
        assert condition(), self.log.read_text()

    def _argv(self, arguments):
        return [str(Path(sys.executable).with_name("launch")), *map(str, arguments)]

    def run(self, run_dir=None):
        return read_run(RunFolder(run_dir or self.run_dir))

    def classes(self, run_dir=None):
        """Each attempt's class; None for one that has not failed."""
        return [attempt.diagnosis and attempt.diagnosis.cls for attempt in self.run(run_dir).attempts]

    def processes(self):
        """All that this test has started and that is still alive, however far it has been orphaned."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == str(self.cwd):
                    found.append(process)
        return found
