"""Runs attempts one by one through the supervisor's warm start, so that tests can share a server."""

import json
import socket
import sys
from dataclasses import dataclass

import pytest
from harness import wait_for

from launcher.command import render, wrap_in_shell
from launcher.command.attempt_spec import AttemptSpec
from launcher.run.plan import Plan
from launcher.supervisor.node.process_tree import ProcessTree
from launcher.supervisor.node.warm_start import WarmStart


@dataclass
class Ended:
    code: int
    why_cold: str | None
    out: str
    err: str


class Attempts:
    def __init__(self, folder, command, **fields):
        self.folder = folder
        self.packages = folder / "site-packages"
        self.plan = Plan("test", str(folder / "run"), str(folder), command, sys.executable, **fields)
        self.plan.env["PYTHONPATH"] = str(self.packages)
        self.warm_start = WarmStart(self.plan, 0)
        self.number = 0
        self.tree = None

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def start(self, *arguments, **env):
        self.number += 1
        self.attempt = self.plan.folder.attempt(self.number)
        self.attempt.path.mkdir(parents=True)
        settings = {"number": self.number, "run_dir": self.plan.run_dir, "keep": 0}
        self.attempt.settings.write_text(json.dumps(settings))
        with socket.create_server(("127.0.0.1", 0)) as spare:
            spec = AttemptSpec(self.number, "127.0.0.1", spare.getsockname()[1], env=env)
        self.invocation = render(self.plan, spec, 0)
        self.invocation.argv.extend(arguments)
        self.start_from(self.warm_start.start(self.invocation))

    def start_from(self, warm):
        self.reason = warm if isinstance(warm, str) else None
        argv, env = wrap_in_shell(self.plan, self.invocation) if self.reason else warm
        self.tree = ProcessTree(
            argv, env, self.folder, self.attempt.node(0, "out"), self.attempt.node(0, "err")
        )

    def printed(self, kind):
        return "".join(path.read_text() for path in sorted(self.attempt.path.glob(f"*.{kind}")))

    def finish(self):
        wait_for(lambda: self.tree.exit_code is not None)
        ended = Ended(
            self.tree.exit_code,
            self.reason or self.warm_start.why_cold(),
            self.printed("out"),
            self.printed("err"),
        )
        self.warm_start.prepare(self.invocation)
        self.tree.end()
        self.tree = None
        self.warm_start.end()
        return ended

    def run(self, *arguments, **env):
        self.start(*arguments, **env)
        return self.finish()

    def close(self):
        if self.tree:
            self.tree.end()
        self.warm_start.close()


@pytest.fixture(autouse=True)
def plain_interpreters(monkeypatch):
    """Warm starts and endings are compared with Python's own, so these go without `tests/startup`."""
    monkeypatch.delenv("PYTHONPATH")


@pytest.fixture
def attempts(tmp_path):
    made = []

    def make(command, **fields):
        made.append(Attempts(tmp_path, command, **fields))
        return made[-1]

    yield make
    for each in made:
        each.close()
