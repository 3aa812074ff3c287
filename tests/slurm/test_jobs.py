"""Jobs on the real cluster that leave each other alone.

The slow ones are all submitted at the start, and looked at last.
"""

import json
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest
from cluster import Job
from harness import TOY, wait_for

from launcher.run.records import Requeued, Started

pytestmark = pytest.mark.xdist_group("slurm")

NAME = 'it\'s "a" $(touch pwned)\ntouch pwned # \\n'


def records(run, kind):
    return [record for record in run.records if isinstance(record, kind)]


@pytest.fixture
def job(cluster, tmp_path):
    with Job(tmp_path, cluster) as job:
        yield job


def second_node_is_sick(job):
    check = job.cwd / "check.sh"
    check.write_text(f'#!/bin/sh\n! grep -qx "$(hostname)" {job.out}/starts-1\n')
    check.chmod(0o755)
    return check


SLOW = {
    "limit": lambda job: (["slurm.time=9", "slurm.warning=480"], job.acts("wait", "ok")),
    "ecc": lambda job: (["nodes=2"], job.acts("1=ecc", "ok")),
    "check": lambda job: (["nodes=2", f"node_check={second_node_is_sick(job)}"], job.acts("0=io", "ok")),
    "oom": lambda job: (["slurm.mem=350M"], job.acts("eat")),
    "array": lambda job: (
        ["-m", "+vars.acts=ok,io+ok,wait+bug", "slurm.parallel=2"],
        job.acts("{acts}", out="{run_dir}/out"),
    ),
    "stall": lambda job: (
        ["nodes=2", "nproc=1", "hang.timeout=6", "policy=observe"],
        [TOY, job.out, "--steps=20", "--fault=wait@12:1"],
    ),
    "nan": lambda job: (
        ["nodes=2", "nproc=1", "warm=true"],
        [TOY, job.out, "--steps=20", "--fault=nan@12:1", "--raise-on-nan"],
    ),
}


@pytest.fixture(scope="module", autouse=True)
def slow(cluster, tmp_path_factory):
    """Hands out each of the jobs once. A test that runs again gets a new one."""
    with ExitStack() as stack:

        def submit(name):
            job = stack.enter_context(Job(tmp_path_factory.mktemp(name), cluster))
            overrides, command = SLOW[name](job)
            job.train(*overrides, command=command, check=0)
            return job

        jobs = {name: submit(name) for name in SLOW}
        yield lambda name: jobs.pop(name, None) or submit(name)


def test_an_array_keeps_its_elements_apart(cluster, slow):
    job = slow("array")
    folders = {
        int(job.run(path.parent).job_id[-1]): path.parent for path in job.run_dir.rglob("ledger.jsonl")
    }
    array = job.run(folders[0]).job_id.partition("_")[0]
    assert [job.result(folders[index]).state for index in (0, 1)] == ["succeeded", "succeeded"]
    wait_for(lambda: job.hosts(out=folders[2] / "out"))
    cluster("scancel", "--signal=USR2", f"{array}_2")
    job.result(folders[2])

    classes = [job.classes(folders[index]) for index in range(3)]
    assert classes == [[None], ["io_error", None], ["time_limit", "user_error"]]
    states = {line["job_id"]: line["state"] for line in job.status()}
    assert states == {f"{array}_0": "succeeded", f"{array}_1": "succeeded", f"{array}_2": "failed"}
    job.env["XDG_STATE_HOME"] = str(job.cwd / "no-recent-launches")  # so SLURM has to know the folder
    assert str(folders[1]) in job("status", "--json", f"{array}_1", check=0).out
    wait_for(lambda: cluster.accounted(f"{array}_2")[-1:] == ["FAILED"])
    assert [cluster.accounted(f"{array}_{index}") for index in (0, 1)] == [["COMPLETED"], ["COMPLETED"]]


def test_no_node_is_left_out_that_the_job_needs(job):
    job.train("wait=true", "nodes=2", "slurm.exclude=node1", command=job.acts("1=ecc", "ok"), check=0)

    assert job.classes() == ["gpu_hardware", None]
    assert not records(job.run(), Requeued)


def test_scancel_is_final(cluster, job):
    job.train("nodes=2", command=job.acts("wait"), check=0)
    job.until(lambda: job.hosts(0) and job.hosts(1))
    cluster("scancel", job.id)

    assert job.result().state == "cancelled"
    assert job.classes() == ["cancelled"]
    wait_for(lambda: not job.processes())
    assert not list(job.run_dir.glob("slurm/secret*"))


def test_a_waiting_job_keeps_its_name_and_can_be_cancelled(cluster, job):
    settings = job.cwd / "home/.config/launcher/site.yaml"
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps({"slurm": {"options": {"hold": True, "job-name": NAME}}}))
    waiting = job.start("wait=true", command=job.acts("ok"))
    wait_for(lambda: job.id or waiting.poll() is not None)

    assert cluster("squeue", "-h", "--format=%j", f"--jobs={job.id}") == NAME
    cluster("scancel", job.id)
    assert waiting.wait() == 143
    assert job.status()[0]["state"] == "cancelled"


def test_a_refusal_is_one_message(job):
    result = job.train("slurm.partition=nowhere", command=job.acts("ok"), check=2)

    assert result.text.count("invalid partition specified: nowhere") == 1
    assert "Traceback" not in result.text


def test_launch_uses_the_allocation_of_the_users_own_script(cluster, job):
    line = shlex.join(["launch", f"run_dir={job.run_dir}", "--", *map(str, job.acts("1=io", "ok"))])
    job_id = job.sbatch("--nodes=2", script=f"{line}; echo $? >status")
    wait_for(lambda: not cluster.queued(job_id))

    assert (job.cwd / "status").read_text() == "0\n", job.log.read_text()
    assert (job.id, job.classes()) == (job_id, ["io_error", None])
    assert job.hosts(0) != job.hosts(1)


def test_in_salloc_the_run_is_on_the_node_and_dies_with_launch(cluster, job):
    line = shlex.join(["launch", f"run_dir={job.run_dir}", "--", *map(str, job.acts("wait"))])
    shell = ["salloc", "sh", "-c", f"{line} & read enter; kill -9 $!; read enter"]
    with subprocess.Popen(shell, cwd=job.cwd, env=job.env, stdin=subprocess.PIPE, bufsize=0) as salloc:
        job.until(job.hosts)
        salloc.stdin.write(b"\n")
        wait_for(lambda: job.run().ended)

    assert job.hosts()[0].startswith("node")
    assert job.run().state == "cancelled"
    wait_for(lambda: not job.processes())


def test_a_nan_on_the_second_node_is_mended_inside_the_allocation(slow):
    job = slow("nan")
    run = job.result()

    assert run.state == "succeeded"
    (started,) = records(run, Started)
    diagnosis = run.attempts[0].diagnosis
    assert (diagnosis.cls, diagnosis.rank, diagnosis.host) == ("nan_loss", 1, started.hosts[1])
    assert run.attempts[1].finished.resumed
    assert json.loads((job.out / "result.json").read_text())["finite"]


def test_a_node_with_ecc_errors_is_left_out(slow):
    job = slow("ecc")
    run = job.result()

    first, second = (started.hosts for started in records(run, Started))
    assert (run.state, job.classes()) == ("succeeded", ["gpu_hardware", None])
    assert records(run, Requeued)[0].excluded == [first[1]]
    assert first[1] not in second


def test_a_node_that_fails_the_sites_check_is_left_out(slow):
    job = slow("check")
    run = job.result()

    first, second = (started.hosts for started in records(run, Started))
    assert (run.state, job.classes()) == ("succeeded", ["io_error", None])
    assert records(run, Requeued)[0].excluded == [first[1]] and first[1] not in second


def test_a_stuck_rank_on_another_node_is_named_with_its_host(slow):
    run = slow("stall").result()

    hang = run.last.diagnosis
    assert (hang.cls, hang.rank, hang.host) == ("hang", 1, run.started.hosts[1])
    assert [line.partition(": step 12, ")[0] for line in hang.positions] == ["rank 1", "rank 0"]


def test_a_job_that_outgrows_its_memory_gets_more(cluster, slow):
    job = slow("oom")
    if not cluster.limits_memory:
        pytest.skip("memory limits need a writable cgroup v1")
    run = job.result()

    assert (run.state, job.classes()) == ("succeeded", ["host_oom", None])
    assert "MinMemoryNode=700M" in cluster("scontrol", "show", "job", run.job_id)


def test_the_warning_of_the_time_limit_requeues_the_job(slow):
    job = slow("limit")
    assert job.result().state == "succeeded"
    assert job.classes()[0] == "time_limit"
    assert (job.out / "signal-0").read_text() == "SIGTERM"


def test_a_job_that_the_first_release_queued_still_starts_and_recovers(job):
    """Two nodes under a prefix, with a NaN at step 12. The fixture is never made again."""
    job.unpack("job-v1", sys.executable)
    outdated = job.run_dir / "probe" / "launcher" / "probe" / "install" / "__init__.py"
    outdated.parent.mkdir(parents=True)
    outdated.write_text("raise ImportError('an older copy of the probe')")
    job_id = job.cluster("sbatch", "--parsable", job.run_dir / "slurm" / "job.sh")
    ledger = job.run_dir / "ledger.jsonl"
    ledger.write_text(ledger.read_text().replace('"job_id":"1"', f'"job_id":"{job_id}"'))
    job.cluster("scontrol", "release", job_id)
    run = job.result()
    assert (run.state, job.classes()) == ("succeeded", ["nan_loss", None])
    assert run.last.finished.applied == ["lr_scale"]
