"""`cwd={run_dir}`: the code is found where the command was typed, and the outputs go to the run."""

import sys

import pytest

from launcher.config import preflight
from launcher.config.compose import recompose
from launcher.run import provenance
from launcher.util.errors import UsageError

OWN = "run_dir=run cwd={run_dir}"


@pytest.mark.parametrize(
    ("typed", "words", "path"),
    [
        ("train.py --out out", "HERE/train.py --out out", None),
        ("python -u ./train.py train.py", f"{sys.executable} -u HERE/train.py train.py", None),
        ("accelerate launch train.py", "accelerate launch HERE/train.py", None),
        ("bash go", "bash HERE/go", None),
        ("./go", "HERE/go", "HERE"),
        ("python -m pkg train.py", f"{sys.executable} -m pkg train.py", "HERE"),
        ("torchrun -m pkg", "pkg", "HERE"),
        ("PYTHONPATH=src:/opt train.py", "HERE/train.py", "HERE/src:/opt"),
    ],
)
def test_only_the_code_is_anchored(shell, monkeypatch, typed, words, path):
    monkeypatch.setenv("PATH", "")
    shell.program("go", "true")
    plan = shell.plan(f"{OWN} -- {typed}")
    assert plan.cwd == plan.run_dir
    assert " ".join(plan.command) == words.replace("HERE", str(shell.cwd))
    assert plan.env.get("PYTHONPATH") == (path and path.replace("HERE", str(shell.cwd)))
    assert recompose(plan, ["grace=1"]).command == plan.command


def test_the_preflight_looks_in_the_launch_folder(shell):
    shell.write("data/0.txt")
    launch = shell.launch(f"{OWN}/work -- train.py --data=data --out out")
    preflight.check(launch)
    assert len(launch.notes) == 1 and f"write {shell.cwd}/data." in launch.notes[0]
    with pytest.raises(UsageError, match=r"no script .*Did you mean train\.py"):
        preflight.check(shell.launch(f"{OWN} -- trian.py"))


def test_a_snapshot_keeps_the_working_folder(shell):
    shell.write("pkg/__main__.py")
    plan = provenance.snapshot(shell.plan(f"{OWN} snapshot=true -- python -m pkg"))
    assert (plan.cwd, plan.env["PYTHONPATH"]) == (plan.run_dir, plan.snapshot_dir)
    assert (shell.cwd / "run/code/pkg/__main__.py").is_file() and provenance.snapshot(plan) == plan
