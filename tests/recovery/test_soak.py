import subprocess
import sys
from importlib import import_module

import pytest
from harness import ROOT


@pytest.fixture
def chaos(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: import_module(f"chaos.{name}")


def test_the_short_form_of_the_chaos_soak(launch):
    arguments = ["--runs=1", "--faults=3", "--steps=150", "--healthy=0", "--seed=1"]
    environment = launch.env | {
        "PYTHONPATH": f"{ROOT / 'scripts'}:{ROOT / 'tests'}",
        "TMPDIR": str(launch.cwd),
    }
    soak = subprocess.run([sys.executable, "-m", "chaos", *arguments], env=environment, text=True, stdout=-1)
    assert soak.returncode == 0, soak.stdout
    assert "faults over 1 runs" in soak.stdout


@pytest.mark.parametrize(
    ("history", "is_lost"),
    [
        ("saved 90, saved 100, start 100", False),
        ("saved 90, saved 100, start 90", True),
        ("saved 90, saved 100, truncated, start 90", False),
        ("saved 90, saved 100, truncated, start 0", True),
        ("truncated, saved 80, saved 90, saved 100, start 90", True),
    ],
)
def test_the_soak_notices_a_lost_checkpoint(chaos, tmp_path, history, is_lost):
    (tmp_path / "history").write_text(history.replace(", ", "\n"))
    assert any(chaos("promises").lost_checkpoints(tmp_path / "history", 10)) == is_lost


def test_faults_that_did_not_strike_are_made_up_for_in_the_same_kind(chaos):
    quota = chaos("tally").Quota(["a", "b"], total=9, per_run=3)
    assert list(iter(quota.take, None)) == [(0, "a", 3), (1, "b", 3), (2, "a", 2), (3, "b", 2)]
    quota.give_back("b", 1)
    assert list(iter(quota.take, None)) == [(4, "b", 1)]
