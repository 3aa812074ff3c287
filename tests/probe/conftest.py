"""`probed(source)` runs a script under the probe at the cost of a fork."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest
from harness import STARTUP
from probe.bench import BOOT, PYTHON, Attempt, environment


@pytest.fixture(scope="session")
def forker():
    command = [PYTHON, str(Path(__file__).with_name("forker.py"))]
    env = environment(PYTHONPATH=f"{BOOT}:{STARTUP}")
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        yield server
        server.kill()


@pytest.fixture
def probed(forker, tmp_path):
    numbers = itertools.count()

    def run(source, world=None, code=0, **remedies):
        attempt = Attempt(tmp_path / str(next(numbers)), source, remedies)
        ranks = [{"RANK": str(r), "LOCAL_RANK": str(r), "WORLD_SIZE": str(world)} for r in range(world or 0)]
        requests = [
            {
                "script": str(attempt.script),
                "cwd": str(attempt.cwd),
                "env": {**attempt.env, **rank},
                **{kind: str(attempt.folder.node(0, kind)) for kind in ("out", "err")},
            }
            for rank in ranks or [{}]
        ]
        print(json.dumps(requests), file=forker.stdin, flush=True)
        attempt.codes = json.loads(forker.stdout.readline())
        return attempt if code is None else attempt.ended(*[code] * len(requests))

    return run
