import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import PATIENCE, Result

from launcher.shared.paths import RunFolder

CONFIG = "lr: 0.05\nsteps: 40\nnan_at: null\nwait_at: null\ncheckpoint: null\n"
HEAD = """\
import os, sys, hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
application = hydra.main(version_base="1.3", config_path=".", config_name="config")
"""


class Application:
    """A user's Hydra application, in the folder of `user`."""

    def __init__(self, user):
        self.user, self.sweep = user, user.cwd / "sweep"
        shutil.copy(Path(__file__).with_name("trainer.py"), user.cwd / "app.py")
        self.configure(CONFIG)

    def configure(self, text):
        (self.user.cwd / "config.yaml").write_text(textwrap.dedent(text))

    def write(self, source):
        (self.user.cwd / "app.py").write_text(HEAD + textwrap.dedent(source))

    def start(self, *overrides, program=("app.py",), **keys):
        ours = [f"hydra.launcher.{key.replace('__', '.')}={value}" for key, value in keys.items()]
        words = ["hydra/launcher=launch", "hydra.sweep.dir=sweep", "hydra.launcher.policy.backoff=0.05"]
        argv = [sys.executable, *program, "-m", *words, *ours, *overrides]
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(argv, cwd=self.user.cwd, env=self.user.env, text=True, **pipes)

    def finish(self, process, check=0):
        try:
            out, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
        assert process.returncode == check, out + err
        return Result(process.returncode, out, err)

    def __call__(self, *overrides, check=0, **options):
        return self.finish(self.start(*overrides, **options), check)

    def run(self, number):
        return self.user.run(self.sweep / str(number))

    def classes(self, number):
        return self.user.classes(self.sweep / str(number))

    def returned(self, number):
        attempt = RunFolder(self.sweep / str(number)).attempt(self.run(number).last.number)
        return json.loads(attempt.returned_numbers.read_text())


@pytest.fixture
def application_of():
    return Application


@pytest.fixture
def app(launch):
    return Application(launch)
