"""What both executors must do alike."""

import json
import sys

import pytest
from cluster import Job
from harness import wait_for

AWKWARD = [
    "two words",
    'it\'s "quoted"',
    "$(touch pwned)",
    "`touch pwned`",
    "a\nb",
    "",
    "${HOME}",
    "a\\b",
    "%j",
]
WITNESS = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('seen.json', 'w'))"


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.xdist_group("slurm"))])
def job(request, tmp_path):
    cluster = request.getfixturevalue("cluster") if request.param == "slurm" else None
    with Job(tmp_path, cluster, request.param) as job:
        yield job


def test_text_setup_and_prefix_reach_the_trainer(job):
    job.run_dir = job.cwd / "it's $(touch pwned) 100%j"
    (job.cwd / "launcher.py").write_text("raise SystemExit('the user has a module of this name')")
    overrides = ["wait=true", "setup=['export FROM_SETUP=1']", "prefix=[env,'FROM_PREFIX=2']"]
    quoted = f'run_dir="{job.run_dir}"'
    job(
        quoted, f"executor={job.executor}", *overrides, "--", sys.executable, "-c", WITNESS, *AWKWARD, check=0
    )

    arguments, env = json.loads((job.cwd / "seen.json").read_text())
    assert arguments == AWKWARD
    assert (env["FROM_SETUP"], env["FROM_PREFIX"]) == ("1", "2")
    assert "probe/boot" in env["PYTHONPATH"]
    assert "SLURM_NTASKS" not in env
    assert not list(job.cwd.rglob("pwned"))
    assert job.run().state == "succeeded"


def test_a_passing_failure_is_retried_and_a_bug_ends_the_run(job):
    result = job.train("wait=true", command=job.acts("io", "bug"), check=1)

    assert job.classes() == ["io_error", "user_error"]
    assert "KeyError" in result.text


def test_launch_stop_lets_the_trainer_save_and_leaves_nothing(job):
    waiting = job.start("wait=true", "stop_signal=SIGUSR1", command=job.acts("wait"))
    job.until(job.hosts)
    job("stop", job.run_dir, check=0)

    assert waiting.wait() == 143
    assert job.run().state == "cancelled"
    assert (job.out / "signal-0").read_text() == "SIGUSR1"
    wait_for(lambda: not job.processes())
    if job.cluster:
        wait_for(lambda: job.cluster.accounted(job.id) not in ([], ["PENDING"], ["RUNNING"]))
        assert job.cluster.accounted(job.id) == ["CANCELLED"]
