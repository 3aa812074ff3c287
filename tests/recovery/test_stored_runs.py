"""Run folders of every released format open and resume. The fixtures are never made again."""

import json

import pytest


@pytest.fixture
def launch(launch):
    """The toy trainer met a NaN at step 24, and stopped on a bug at step 33."""
    launch.unpack("run-v1")
    return launch


def test_a_run_in_format_1_opens_and_resumes(launch):
    status = json.loads(launch("status", "--json", launch.run_dir, check=0).out)
    assert (status["state"], status["numerics_changed"]) == ("failed", True)
    assert [(one["class"], one["step"]) for one in status["attempts"]] == [
        ("nan_loss", 27),
        ("user_error", 33),
    ]
    assert "KeyError" in launch("logs", launch.run_dir, check=0).out
    launch("report", launch.run_dir, check=0)
    assert "KeyError" in (launch.run_dir / "report.html").read_text()

    assert "resumed from step 30" in launch("resume", launch.run_dir, check=0).out
    assert launch.run().last.finished.applied == ["lr_scale"]
    assert json.loads((launch.out / "result.json").read_text())["finite"]


def test_a_run_in_format_1_rolls_back_to_a_copy_that_it_has_kept(launch):
    decision = {"action": "stop", "reason": "", "before": 15}
    with (launch.run_dir / "ledger.jsonl").open("a") as ledger:
        print(json.dumps({"kind": "decided", "decision": decision}), file=ledger)
        print(json.dumps({"kind": "ended", "state": "failed", "reason": "", "exit_code": 1}), file=ledger)
    assert "resumed from step 10" in launch("resume", launch.run_dir, check=0).out
    assert (launch.run().last.from_step, launch.run().last.began.moved) == (10, [str(launch.out / "last.pt")])
