"""Attempts run one by one through `Warmth`, so that one server can be put to many tests."""

import json
import socket
import sys
from dataclasses import dataclass

import pytest
from harness import wait_for

from launcher.config.command import enclose, render
from launcher.plan import Plan
from launcher.supervisor.messages import Orders
from launcher.supervisor.tree import Tree
from launcher.supervisor.warmth import Warmth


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
        self.warmth = Warmth(self.plan, 0)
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
        self.attempt.settings.write_text(json.dumps({"number": self.number, "run_dir": self.plan.run_dir}))
        with socket.create_server(("127.0.0.1", 0)) as spare:
            orders = Orders(self.number, "127.0.0.1", spare.getsockname()[1], env=env)
        self.invocation = render(self.plan, orders, 0)
        self.invocation.argv.extend(arguments)
        self.start_from(self.warmth.start(self.invocation))

    def start_from(self, warm):
        self.reason = warm if isinstance(warm, str) else None
        argv, env = enclose(self.plan, self.invocation) if self.reason else warm
        self.tree = Tree(argv, env, self.folder, self.attempt.node(0, "out"), self.attempt.node(0, "err"))

    def printed(self, kind):
        return "".join(path.read_text() for path in sorted(self.attempt.path.glob(f"*.{kind}")))

    def finish(self):
        wait_for(lambda: self.tree.exit_code is not None)
        ended = Ended(
            self.tree.exit_code,
            self.reason or self.warmth.why_cold(),
            self.printed("out"),
            self.printed("err"),
        )
        self.warmth.prepare(self.invocation)
        self.tree.end()
        self.tree = None
        self.warmth.end()
        return ended

    def run(self, *arguments, **env):
        self.start(*arguments, **env)
        return self.finish()

    def close(self):
        if self.tree:
            self.tree.end()
        self.warmth.close()


@pytest.fixture
def attempts(tmp_path):
    made = []

    def make(command, **fields):
        made.append(Attempts(tmp_path, command, **fields))
        return made[-1]

    yield make
    for each in made:
        each.close()
