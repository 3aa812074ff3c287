"""The real `launch` and the real probe, each forked from a server that has done its imports."""

import json
import os
import pickletools
import re
import secrets
import subprocess
import sys
import textwrap
import zipfile
from contextlib import contextmanager

import pytest
from harness import PYTHON, TRAINERS, Launch

from launcher.shared import jsonlines
from launcher.shared.paths import PACKAGE

PRELUDE = """\
import glob, json, os, pickle, shutil, sys, torch
from pathlib import Path
from job import *
os.makedirs("out", exist_ok=True)
"""


@contextmanager
def serving(python, script, *path):
    address = f"launcher-tests-{secrets.token_hex(8)}"
    path = os.pathsep.join(map(str, path))
    env = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    argv = [python, TRAINERS / script, address]
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield address


@pytest.fixture(scope="session")
def server():
    with serving(PYTHON, "forking.py", PACKAGE / "probe" / "boot", TRAINERS) as address:
        yield address


@pytest.fixture(scope="session")
def launch_server():
    with serving(sys.executable, "forking_launch.py") as address:
        yield address


class Project(Launch):
    HANDED = "resume_args='--resume {checkpoint}'"

    def __init__(self, folder, server, launch_server):
        super().__init__(folder)
        self.env["FORKING_SERVER"] = server
        self.client = [sys.executable, "-IS", TRAINERS / "forked.py", f"@{launch_server}"]

    def script(self, source, name="train.py"):
        """Write the script, and return the command that runs it."""
        path, text = self.cwd / name, PRELUDE + textwrap.dedent(source)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        return [sys.executable, "-IS", TRAINERS / "forked.py", name]

    def training(self, *overrides, command):
        return super().training("warm=false", "policy.backoff=0", *overrides, command=command)

    def go(self, source, *overrides, faults="", check=0, arguments=()):
        self.env["FAULTS"] = faults
        self.result = self.train(*overrides, command=[*self.script(source), *arguments], check=check)
        events = [
            event for path in self.run_dir.glob("attempts/*/*.events") for event in jsonlines.read(path)
        ]
        assert not [
            event["traceback"] for event in events if event["kind"] == "warning" and "traceback" in event
        ]
        return self.result

    def bare(self, source, *arguments, faults=""):
        argv = [*self.script(source), *arguments]
        return subprocess.run(
            argv, cwd=self.cwd, env={**self.env, "FAULTS": faults}, capture_output=True, text=True
        )

    def recipe(self, **layout):
        """The override for a recipe that has these patterns, pointers and links, under `run/out`."""
        path = self.cwd / "conf" / "launcher" / "recipe" / "own.yaml"
        path.parent.mkdir(parents=True)
        globs = {key: [f"{{run_dir}}/out/{each}" for each in some] for key, some in layout.items()}
        path.write_text(json.dumps({"checkpoints": globs}))
        self.out = self.run_dir / "out"
        return "+recipe=own"

    def said(self, word):
        """What the script printed after `word`, each time."""
        return re.findall(rf"^{word} (.*)", self.result.out, re.MULTILINE)

    def status(self):
        return json.loads(self("status", "--json", self.run_dir, check=0).out)

    @property
    def origins(self):
        return [attempt.from_step for attempt in self.run().attempts]

    @property
    def moved(self):
        paths = (path for attempt in self.run().attempts for path in attempt.began.moved)
        return sorted(os.path.relpath(path, self.out) for path in paths)

    def names(self, folder=""):
        return sorted(os.listdir(self.out / folder))

    def shelf(self, name):
        """The steps of the checkpoints in the folder `kept/NAME`."""
        kept = [path.name for path in self.run_dir.glob(f"kept/{name}/step-*") if path.suffix != ".json"]
        return sorted(int(name.split(".")[0].removeprefix("step-")) for name in kept)

    def step_in(self, name):
        with zipfile.ZipFile(self.out / name) as archive:
            data = archive.read(next(each for each in archive.namelist() if each.endswith("/data.pkl")))
        return next(value for code, value, _ in pickletools.genops(data) if code.name.startswith("BININT"))


@pytest.fixture
def make_project(server, launch_server, tmp_path):
    made = []

    def make(name="project"):
        made.append(Project(tmp_path.resolve() / name, server, launch_server))
        return made[-1]

    yield make
    for project in made:
        project.__exit__()


@pytest.fixture
def project(make_project):
    return make_project()
