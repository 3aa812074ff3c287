"""Faults that a restart cures. The weights must come out as bare torchrun's, bit for bit."""

import json
import os
import subprocess

import pytest
from harness import PYTHON, TOY, Launch, wait_for

pytestmark = pytest.mark.xdist_group("faults")  # so that the reference is made once


def digest(out):
    return json.loads((out / "result.json").read_text())["digest"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    bare = Launch(tmp_path_factory.mktemp("bare"))
    # Its exit status is not asked for, since gloo can abort once the work is done.
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, TOY, bare.out], env=bare.env, cwd=bare.cwd)
    return digest(bare.out)


def toy(launch, *flags):
    return ["torchrun", "--nproc-per-node=2", TOY, launch.out, *flags]


def failures(launch):
    return [(one.diagnosis.cls, one.diagnosis.rank) for one in launch.run().attempts if one.diagnosis]


def test_a_healthy_run_is_left_alone(launch, undisturbed):
    result = launch.train(command=toy(launch, "--noisy"), check=0)
    assert launch.classes() == [None]
    assert digest(launch.out) == undisturbed
    assert "step 39 loss" in result.out and "NaN watch" in result.err


def test_a_kill_in_a_save_and_six_io_errors(launch, undisturbed):
    faults = [f"--fault=io@{step}:1" for step in (12, 17, 22, 27, 32, 37)]
    launch.train("policy.failures=2", command=toy(launch, "--fault=kill-in-save@10", *faults), check=0)
    assert failures(launch) == [("killed", 0), *[("io_error", 1)] * 6]
    assert digest(launch.out) == undisturbed


def test_a_rank_that_loops_and_prints_for_ever(launch, undisturbed):
    launch.train("hang.timeout=4", command=toy(launch, "--fault=loop@12:1"), check=0)
    assert failures(launch)[0] == ("hang", 1)
    assert "toy.py" in launch.run().attempts[0].diagnosis.where
    assert digest(launch.out) == undisturbed


def test_a_killed_supervisor_and_a_truncated_checkpoint(launch, undisturbed):
    supervisor = launch.start(command=toy(launch, "--fault=wait@22"))
    launch.wait_for((launch.out / "waiting-22").exists)
    supervisor.kill()
    supervisor.wait()
    wait_for(lambda: not launch.processes())
    assert json.loads(launch("status", "--json", launch.run_dir).out)["state"] == "lost"

    os.truncate(launch.out / "last.pt", 100)
    result = launch("resume", launch.run_dir, check=0)
    assert "resumed from step" in result.out
    assert launch.run().last.began.checkpoint.step >= 15
    assert digest(launch.out) == undisturbed


def test_a_script_that_does_not_resume_is_told_so_and_stopped_before_it_loses_too_much(launch):
    flags = ["--no-resume", "--fault=io@12", "--fault=io@30"]
    result = launch.train("rollback.max_lost=20", command=[PYTHON, TOY, launch.out, *flags], check=1)
    assert launch.run().last.finished.resumed is False
    assert "resume_args" in result.err and "would lose 30 steps" in result.err


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_under_checkpoints_and_ledger_is_waited_out(small_disk, launch, undisturbed):
    launch.run_dir, launch.out = small_disk / "run", small_disk / "out"
    # One checkpoint so far, and a large one: neither a spare copy nor the ledger's reserve can make room.
    supervisor = launch.start(command=toy(launch, "--fault=wait@7", "--ballast=150000"))
    launch.wait_for((launch.out / "waiting-7").exists)
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk / 'filler'}", "bs=4096"], capture_output=True)
    (launch.out / "go-7").touch()
    launch.wait_for(lambda: "waiting for space" in launch.log.read_text())
    (small_disk / "filler").unlink()
    assert supervisor.wait() == 0, launch.log.read_text()
    assert launch.classes() == ["disk_full", None]
    assert launch.run().last.began.checkpoint.step == 5
    assert digest(launch.out) == undisturbed
