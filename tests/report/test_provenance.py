import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from ledgers import failed, fold, recovered

from launcher.run import provenance
from launcher.run.plan import Plan
from launcher.supervisor import trackers
from launcher.util.errors import UsageError


@pytest.fixture
def plan(tmp_path):
    files = {
        "train.py": "from model import net; print(net.WIDTH, open('data/x.txt').read())",
        "model/__init__.py": "",
        "model/net.py": "WIDTH = 1",
        "data/x.txt": "old",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return Plan("toy", str(tmp_path / "runs" / "a"), str(tmp_path), ["train.py"], sys.executable)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_commit_versions_and_settings_without_secrets(plan, tmp_path):
    def git(*words):
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    (tmp_path / "model/net.py").write_text("WIDTH = 2")
    plan.notify, plan.env = ["slack://T0/B0/hush"], {"HF_TOKEN": "hush"}
    found = provenance.collect(plan)
    assert (found["commit"], found["dirty"]) == (git("rev-parse", "HEAD"), True)
    assert found["versions"]["torch"] == version("torch")
    assert found["config"]["command"] == ["train.py"]
    assert "hush" not in json.dumps(found)


def test_the_fingerprint_follows_code_and_not_what_the_trainer_writes(plan, tmp_path):
    before = provenance.fingerprint(plan)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/dumped_config.py").write_text("lr = 1")
    (tmp_path / "metrics.json").write_text("{}")
    assert provenance.fingerprint(plan) == before
    (tmp_path / "model/net.py").write_text("WIDTH = 22")
    assert provenance.fingerprint(plan) not in (before, None)


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]])
def test_a_snapshot_freezes_the_code_and_not_the_data(plan, tmp_path, command):
    plan.command, plan.snapshot = command, True
    frozen = provenance.snapshot(plan)
    before = provenance.fingerprint(frozen)
    (tmp_path / "model/net.py").write_text("WIDTH = 22")
    (tmp_path / "data/x.txt").write_text("new")
    assert provenance.snapshot(frozen) == frozen  # a resumed run
    assert subprocess.check_output([sys.executable, *frozen.command], cwd=frozen.cwd) == b"1 new\n"
    assert provenance.fingerprint(frozen) == before

    again = provenance.snapshot(plan)  # a new launch into the same folder
    assert subprocess.check_output([sys.executable, "-B", *again.command], cwd=again.cwd) == b"22 new\n"


def test_a_second_snapshot_never_writes_through_a_link(plan, tmp_path):
    provenance.snapshot(plan)
    (tmp_path / "data/prepare.py").write_text("mine")
    provenance.snapshot(plan)
    assert (tmp_path / "data/prepare.py").read_text() == "mine"
    assert not os.path.samefile(tmp_path / "data", plan.folder.path / "code/data")


def test_a_snapshot_of_nothing_is_refused(plan, tmp_path):
    plan.cwd, plan.command = str(tmp_path / "data"), ["true"]
    with pytest.raises(UsageError, match="no files of code"):
        provenance.snapshot(plan)


def test_wandb_continues_after_a_restart_and_branches_after_a_rollback(plan, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    first, restarted, rolled_back = (
        trackers.environment(plan, fold(records)) for records in (recovered()[:2], failed(), recovered())
    )
    assert first == restarted and first["WANDB_RESUME"] == "allow"
    assert rolled_back["WANDB_RUN_ID"] != first["WANDB_RUN_ID"]
    assert rolled_back["WANDB_RUN_GROUP"] == first["WANDB_RUN_GROUP"]

    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    assert list(trackers.environment(plan, fold(failed()))) == ["WANDB_RUN_GROUP", "LAUNCHER_HISTORY"]
    plan.setup = ["export WANDB_RUN_GROUP=mine"]
    assert trackers.environment(plan, fold(failed())) == {"LAUNCHER_HISTORY": "1,1"}
