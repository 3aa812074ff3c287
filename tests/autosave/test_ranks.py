"""Landings under real torchrun: several ranks, wrappers and frameworks, and the save at the last moment."""

import re
import subprocess
from pathlib import Path

import pytest
from cluster import Job
from harness import PYTHON, Launch

from launcher.shared.loss_curve import read_losses
from launcher.shared.paths import RunFolder

HERE = Path(__file__).parent
PACED = HERE / "paced_job.py"


def undisturbed(launch, ranks, *command, enough=None):
    """The folder and the output of a run under bare torchrun."""
    bare = Launch(launch.cwd / "bare")
    if enough:
        (bare.cwd / "enough").write_text(str(enough))
    argv = [PYTHON, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", *command]
    return bare.cwd, subprocess.run(argv, env=bare.env, cwd=bare.cwd, capture_output=True, text=True).stdout


def results(text):
    found = set(re.findall(r"^(?:\S+ ){0,2}?(result .*)", text, re.MULTILINE))
    assert found
    return found


def differences(launch):
    return [each.difference for attempt in launch.run().attempts for each in attempt.landed.values()]


def test_ddp_fsdp_and_compile(launch):
    command = [HERE / "wrapped_job.py", "ddp", "fsdp", "fsdp2", "aot_eager", "power_sgd"]
    launch.env["KILLS"] = "1"
    result = launch.train("nproc=2", "autosave.every=5", "policy.backoff=0", command=command, check=0)
    assert launch.classes() == ["killed"] * 10 + [None]
    assert [attempt.from_step for attempt in launch.run().attempts] == [None] + [10, 20] * 5
    assert set(differences(launch)) == {None}
    assert results(result.out) <= results(undisturbed(launch, 2, *command)[1])
    assert len({line.split()[1] for line in results(result.out)}) == 5


@pytest.mark.parametrize(
    ("framework", "ranks", "starts"), [("lightning", 2, [12, 24]), ("transformers", 1, [14, 28])]
)
def test_a_framework_goes_on_from_its_checkpoint_and_then_the_autosave(launch, framework, ranks, starts):
    command = [HERE / "framework_job.py", framework]
    launch.env["KILLS"] = "1"
    result = launch.train(f"nproc={ranks}", "autosave.every=5", command=command, check=0)
    forwards = [each for attempt in launch.run().attempts for each in attempt.fast_forwards.values()]
    assert [(each.origin, each.target) for each in forwards] == list(zip(starts, [15, 30], strict=True))
    assert launch.classes() == ["killed", "killed", None]
    assert differences(launch) == [None, None]
    assert results(result.out) == results(undisturbed(launch, ranks, *command)[1])


def has_trained(launch, attempt):
    return len(read_losses(RunFolder(launch.run_dir).attempt(attempt).losses)) >= 8


def assert_little_was_lost(launch):
    attempts = launch.run().attempts
    for before, after in zip(attempts, attempts[1:], strict=False):
        assert 0 <= before.finished.step - after.from_step <= 2
    assert set(differences(launch)) == {None}
    bare, _ = undisturbed(launch, 2, PACED, enough=attempts[-1].finished.step)
    assert (launch.cwd / "result").read_text() == (bare / "result").read_text()


def test_launch_stop_saves_at_the_last_moment(launch):
    supervisor = launch.start("nproc=2", "autosave.every=1h", command=[PACED])
    launch.wait_for(lambda: has_trained(launch, 1))
    launch("stop", launch.run_dir, check=0)
    supervisor.wait()
    (launch.cwd / "enough").write_text(str(launch.run().last.finished.step + 20))
    launch("resume", launch.run_dir, check=0)
    assert_little_was_lost(launch)


@pytest.mark.xdist_group("slurm")
def test_two_time_limits_and_a_preemption_on_two_nodes(cluster, tmp_path):
    place = [
        "RANK={node_rank}",
        "LOCAL_RANK=0",
        "WORLD_SIZE=2",
        "MASTER_ADDR={master_addr}",
        "MASTER_PORT={port}",
    ]
    preempt = ["sbatch", "--partition=high", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true"]
    with Job(tmp_path, cluster) as job:
        job.train("nodes=2", command=["env", *place, PYTHON, PACED], check=0)
        warn = ["scancel", "--signal=USR2", job.id]  # what SLURM sends ahead of the time limit
        for attempt, upheaval in enumerate([warn, preempt], 1):
            job.until(lambda attempt=attempt: has_trained(job, attempt))
            cluster(*upheaval)
        # This one comes at the landing, when the second node may not have reported yet that it can save.
        events = RunFolder(job.run_dir).attempt(3).path / "rank-0.events"
        job.until(lambda: events.exists() and "autosave_ready" in events.read_text())
        cluster(*warn)
        job.until(lambda: job.run().attempts[2].finished)
        (job.cwd / "enough").write_text(str(job.run().attempts[2].finished.step + 20))
        assert job.result().state == "succeeded"
        assert job.classes() == ["time_limit", "preempted", "time_limit", None]
        assert_little_was_lost(job)
