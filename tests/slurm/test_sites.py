"""A site unlike the usual test cluster: it signals every process, has small arrays and requeues on request.

All the jobs are submitted at the start, and wait side by side.
"""

import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
from cluster import Job, require_slurm, started_cluster
from harness import wait_for

from launcher.run.plan import load_plan
from launcher.run.records import Opened, Requeued, Started
from launcher.warm import client

pytestmark = pytest.mark.xdist_group("slurm")

SETTINGS = ("ProctrackType=proctrack/linuxproc", "MaxArraySize=3", "JobRequeue=0")


def line(*overrides, command):
    return shlex.join(["launch", "policy.backoff=0.05", *overrides, "--", *map(str, command)])


def records(run, kind):
    return [record for record in run.records if isinstance(record, kind)]


def folders(root):
    return sorted(path.parent for path in root.rglob("ledger.jsonl"))


def warned(job):
    job.train("warm=true", command=[Path(__file__).with_name("warned_job.py")], check=0)


def sweep(job):
    sizes = ["-m", "+vars.seed=0,1,2,3,4", "slurm.parallel=2"]
    job.waiting = job.start("wait=true", *sizes, command=job.acts("ok", out="{run_dir}/out"))


def requeued(job):
    """Its time limit is cut while it runs in the second allocation. As many do, its line names a node."""
    limit = "scontrol update JobId=$SLURM_JOB_ID TimeLimit"
    cut = f'[ "$SLURM_RESTART_COUNT" != 1 ] || {limit}=2; exec "$@"'
    command = ["sh", "-c", cut, "sh", *job.acts("1=ecc", "wait", "ok")]
    launch = line("slurm.requeue=true", "slurm.warning=95", "+env.FIRST=NODE", command=command)
    script = f"{limit}=60; exec {launch.replace('=NODE', '=$SLURMD_NODENAME')}"
    job.own = job.sbatch("--nodes=2", "--time=60", "--requeue", script=script)


def kept(job):
    """It would be requeued after 20 s, but for the site's default."""
    launch = line(
        f"run_dir={job.run_dir}", "slurm.requeue=true", "slurm.warning=580", command=job.acts("wait")
    )
    job.own = job.sbatch("--time=10", script=f"{launch}; echo $? >status")


@pytest.fixture(scope="module")
def site():
    require_slurm()
    with started_cluster(*SETTINGS) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def jobs(site, tmp_path_factory):
    """Hands out each of the jobs once. A test that runs again gets a new one."""
    with ExitStack() as stack:

        def submit(start):
            job = stack.enter_context(Job(tmp_path_factory.mktemp(start.__name__), site))
            start(job)
            return job

        started = {start: submit(start) for start in (requeued, kept, warned, sweep)}
        yield lambda start: started.pop(start, None) or submit(start)


def test_the_warning_spares_a_warm_trainer_its_workers_and_torchrun(site, jobs):
    job = jobs(warned)
    job.until((job.cwd / "reached").exists)
    site("scancel", "--signal=USR2", job.id)
    run = job.result()

    assert (run.state, job.classes()) == ("succeeded", ["io_error", "time_limit", None])
    assert (job.cwd / "stopped").read_text() == "SIGTERM"
    assert run.attempts[1].finished.why_cold in (None, client.TOO_SLOW)
    assert run.attempts[2].from_step == run.attempts[1].finished.autosave > 30


def test_a_sweep_is_larger_than_an_array(jobs):
    job = jobs(sweep)
    assert job.waiting.wait() == 0, job.log.read_text()

    runs = [job.run(folder) for folder in folders(job.run_dir)]
    assert [run.state for run in runs] == ["succeeded"] * 5
    assert [run.job_id.partition("_")[2] for run in runs] == ["0", "1", "2", "0", "1"]
    for run in runs:
        assert sum(other.started.time <= run.started.time < other.ended.time for other in runs) <= 2


def test_stop_cancels_one_element_and_only_the_jobs_that_it_submitted(site, tmp_path):
    submit = "sbatch --hold --output=/dev/null --wrap=true"
    with Job(tmp_path, site) as job:
        script = f"{submit} --parsable --array=0-1 >ids-$0; {submit} --wait >waits-$0"
        job.train("-m", "+vars.n=0,1", command=["sh", "-c", script, "{n}"], check=0)
        waits = [tmp_path / f"waits-{n}" for n in (0, 1)]
        wait_for(lambda: all(file.exists() and file.read_text() for file in waits))
        first, second = folders(job.run_dir)

        def queued(n):
            array, single = ((tmp_path / f"{name}-{n}").read_text().split()[-1] for name in ("ids", "waits"))
            return [site.queued(job_id) for job_id in (f"{array}_0", f"{array}_1", single)]

        job("stop", "--no-wait", second, check=0)
        element = job.result(second).job_id
        assert site("squeue", "-h", "--states=all", "--format=%T", f"--jobs={element}") == "CANCELLED"
        assert (queued(0), queued(1)) == (["PENDING"] * 3, [""] * 3)
        assert job.run(first).state == "running"


def test_the_users_own_job_leaves_a_node_out_and_outlasts_its_time_limit(site, jobs):
    job = jobs(requeued)
    wait_for(lambda: not site.queued(job.own))
    print(job.log.read_text())

    (folder,) = folders(job.cwd / "runs")
    run = job.run(folder)
    assert (run.state, job.classes(folder)) == ("succeeded", ["gpu_hardware", "time_limit", None])
    assert len(records(run, Opened)) == 1
    first, *later = (started.hosts for started in records(run, Started))
    assert records(run, Requeued)[0].excluded == [first[1]]
    assert not any(first[1] in hosts for hosts in later)
    assert (job.out / "signal-0").read_text() == "SIGTERM"
    assert load_plan(folder).env["FIRST"] == later[-1][0]


def test_a_job_that_cannot_be_requeued_is_not_stopped_early_and_is_not_ours_to_cancel(site, jobs):
    job = jobs(kept)
    job.until(job.hosts)
    assert "slurm.requeue=true has no effect" in job.log.read_text()
    assert job.run().last.finished is None
    job("stop", job.run_dir, check=0)
    wait_for(lambda: not site.queued(job.own))

    assert (job.cwd / "status").read_text() == "143\n"
    assert site("squeue", "-h", "--states=all", "--format=%T", f"--jobs={job.own}") == "COMPLETED"
