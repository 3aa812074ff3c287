import os
import shlex

import pytest

from launcher.config.compose import compose
from launcher.util.errors import UsageError


class Shell:
    """`launch` as far as its plans, in this process, in an empty folder with an empty home."""

    def __init__(self, cwd):
        self.cwd = cwd

    def write(self, path, content=""):
        path = self.cwd / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def program(self, path, script):
        self.write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)

    def launch(self, line, *words):
        return compose([*shlex.split(line), *words])

    def plan(self, line, *words):
        (plan,) = self.launch(line, *words).plans
        return plan

    def refusal(self, line, *words):
        with pytest.raises(UsageError) as caught:
            self.launch(line, *words)
        return str(caught.value)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(
            ("SLURM", "XDG_", "CUDA_", "PYTORCH_", "PET_", "TORCH_", "PYTHONPATH", "ENVIRONMENT")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("launcher.command.machine._installed_gpus", lambda: 0)
    monkeypatch.chdir(tmp_path)
    shell = Shell(tmp_path)
    shell.write("train.py")
    return shell
