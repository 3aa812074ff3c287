"""The supervisor outlives its own bugs. Each is planted in a real `launch`, around a real command."""

import json
import signal
import subprocess
import sys

import pytest

from launcher.cli.main import main

FLAKY = ["sh", "-c", "[ -e struck ] || { touch struck; sleep 0.2; exit 3; }; sleep 0.2"]
PLANT = """
import sys
from unittest import mock
from launcher.cli.main import main
with mock.patch(sys.argv[1], side_effect=ZeroDivisionError("planted")):
    sys.exit(main(sys.argv[2:]))
"""


def with_bug(launch, target, *overrides):
    argv = [sys.executable, "-c", PLANT, f"launcher.{target}", *launch.training(*overrides, command=FLAKY)]
    return subprocess.run(argv, cwd=launch.cwd, env=launch.env, capture_output=True, text=True)


@pytest.mark.parametrize(
    "target",
    [
        "supervisor.node.local_node.examine",
        "supervisor.evidence.gather",
        "supervisor.checkpoints.Checkpoints.prepare",
        "supervisor.checkpoints.Checkpoints.watch",
        "supervisor.checkpoints.Checkpoints.review",
        "supervisor.hang_detector.HangDetector.observe",
        "supervisor.sick_nodes.SickNodes.blame",
        "supervisor.curves.Curves.read_on",
        "supervisor.live_progress.LiveProgress.publish",
        "run.provenance.fingerprint",
        "report.page.write_run",
        "report.narration.narrate",
    ],
)
def test_a_bug_in_a_part_costs_the_run_nothing(launch, target):
    result = with_bug(launch, target)
    assert (result.returncode, launch.classes()) == (0, ["unknown", None]), result.stderr
    assert "ZeroDivisionError: planted" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("target", ["supervisor.loop.decide", "supervisor.attempt.AttemptRunner._poll"])
def test_any_other_bug_ends_the_run_on_record(launch, target):
    result = with_bug(launch, target, "hook=[sh,-c,'cat > event.json']")
    event = json.loads((launch.cwd / "event.json").read_text())
    assert (result.returncode, event["event"], launch.run().state) == (1, "failed", "failed")
    assert "the launcher itself failed: ZeroDivisionError" in event["reason"]
    assert "Traceback" in (launch.run_dir / "launcher-errors.log").read_text()
    assert "Traceback" not in result.stderr and launch.processes() == []

    launch("resume", launch.run_dir, check=0)


def test_main_restores_the_signal_handlers(launch, monkeypatch):
    monkeypatch.chdir(launch.cwd)
    monkeypatch.setenv("XDG_STATE_HOME", str(launch.cwd / "state"))
    before = [signal.getsignal(number) for number in signal.valid_signals()]
    assert main(launch.training(command=["true"])) == 0
    assert [signal.getsignal(number) for number in signal.valid_signals()] == before


def test_a_password_that_spells_a_class_does_not_hide_it(launch):
    launch.train("env.DB_PASSWORD=unknown", command=FLAKY, check=0)
    assert launch.classes() == ["unknown", None]
