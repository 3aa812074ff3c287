"""The real probe in real ranks and the real keeper between them, without the cost of torchrun."""

import json
import os
import subprocess
import textwrap
import zipfile

import msgspec
import pytest
from harness import PYTHON, TRAINERS

from launcher import jsonlines
from launcher.checkpoints.model import Layout, Rollback
from launcher.layout import PACKAGE
from launcher.plan import Plan, Recipe
from launcher.supervisor.keeper import Keeper
from launcher.traces import ATTEMPT_VARIABLE


@pytest.fixture(scope="session")
def server():
    env = {**os.environ, "PYTHONPATH": str(PACKAGE / "probe" / "boot"), "OMP_NUM_THREADS": "1"}
    argv = [PYTHON, TRAINERS / "forking.py"]
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


class Run:
    def __init__(self, server, folder, world=1, keep=8, cap=10**9, **layout):
        self.server, self.cwd, self.world, self.cap = server, folder, world, cap
        self.out = folder / "out"
        self.out.mkdir(parents=True)
        layout = Layout(**{key: [str(self.out / each) for each in globs] for key, globs in layout.items()})
        self.plan = Plan("test", str(folder / "run"), str(folder), [], PYTHON, nproc=world)
        self.plan.recipe, self.plan.rollback = Recipe(checkpoints=layout), Rollback(keep=keep)
        self.kept = self.plan.folder.kept
        self.number = 0
        self.chosen = None

    @property
    def keeper(self):
        """A new one each time, as after the supervisor's death."""
        return Keeper(self.plan)

    def restore(self, before=None):
        self.chosen = self.keeper.choose(before)
        self.moved = self.keeper.restore(self.chosen, rollback=before is not None)
        return self.chosen.step if self.chosen else None

    def outside(self, script):
        """Run it with no probe."""
        assert self._rank(script, {"RANK": "0"}) == 0

    def attempt(self, script, before=None, codes=None):
        """The ranks run one after the other. Returns the keeper's review."""
        self.restore(before)
        self.number += 1
        folder = self.plan.folder.attempt(self.number)
        folder.path.mkdir(parents=True)
        settings = {"number": self.number, "run_dir": self.plan.run_dir, "checkpoint": self.chosen}
        settings |= {
            "keep": self.plan.rollback.keep,
            "bytes": self.cap,
            "layout": self.plan.recipe.checkpoints,
        }
        folder.settings.write_bytes(msgspec.json.encode(settings))
        script = f"chosen = {self.chosen and self.chosen.path!r}\n{textwrap.dedent(script)}"
        env = {ATTEMPT_VARIABLE: str(folder.path), "WORLD_SIZE": str(self.world)}
        ranks = [str(rank) for rank in range(self.world)]
        self.codes = [self._rank(script, {**env, "RANK": rank, "LOCAL_RANK": rank}) for rank in ranks]
        assert codes == "any" or self.codes == (codes or [0] * self.world)
        self.events = [event for rank in ranks for event in jsonlines.read(folder.rank(rank, "events"))]
        assert not [event for event in self.events if "traceback" in event and event["kind"] == "warning"]
        return self.keeper.review(self.number, self.events, self.chosen)

    def _rank(self, script, env):
        request = {"script": textwrap.dedent(script), "env": env, "cwd": str(self.cwd)}
        print(json.dumps(request), file=self.server.stdin, flush=True)
        return int(self.server.stdout.readline())

    def names(self, folder=""):
        return sorted(os.listdir(self.out / folder))

    def shelf(self, name):
        """The steps in the names of what is kept there."""
        kept = [path.name for path in (self.kept / name).glob("step-*") if path.suffix != ".json"]
        return sorted(int(name.split(".")[0].removeprefix("step-")) for name in kept)

    def step_in(self, name):
        """Read from the weights themselves."""
        with zipfile.ZipFile(self.out / name) as archive:
            data = archive.read(next(each for each in archive.namelist() if each.endswith("/data/0")))
        return memoryview(data).cast("f")[0]


@pytest.fixture
def make_run(server, tmp_path):
    return lambda name="job", **options: Run(server, tmp_path.resolve() / name, **options)


@pytest.fixture
def run(make_run):
    return make_run()
