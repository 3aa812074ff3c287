"""Scripts and jobs that were written for srun, on the real cluster."""

import json
import shlex
import subprocess
import sys
import time

import pytest
from cluster import Job
from harness import PYTHON, TRAINERS, wait_for

from launcher.run.records import Started

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.timeout(600)]

TASKS = TRAINERS / "tasks.py"
TWO_BY_TWO = ("--nodes=2", "--ntasks-per-node=2")
# What differs between two steps, however they are started.
OF_THE_STEP = {"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_TASK_PID", "SLURM_SRUN_COMM_PORT"}
OF_THE_STEP |= {"SLURM_STEP_LAUNCHER_PORT", "SLURM_EXPORT_ENV", "SLURM_KILL_BAD_EXIT", "SLURM_OOM_KILL_STEP"}
WITNESS = """
import json, os, sys
seen = {name: value for name, value in os.environ.items() if name.startswith(("SLURM", "CUDA_"))}
number = os.environ.get("SLURM_PROCID") or os.environ["NODE_RANK"]
open(f"{sys.argv[1]}-{number}.json", "w").write(json.dumps(seen))
"""


@pytest.fixture
def job(cluster, tmp_path):
    with Job(tmp_path, cluster) as job:
        (job.cwd / "witness.py").write_text(WITNESS)
        yield job


def line(job, *command, keys=()):
    return shlex.join(["launch", f"run_dir={job.run_dir}", "warm=false", *keys, "--", *map(str, command)])


def sbatch(job, script, *options):
    argv = ["sbatch", "--parsable", *options, f"--output={job.log}", "--open-mode=append", f"--wrap={script}"]
    return subprocess.check_output(argv, cwd=job.cwd, env=job.env, text=True).strip()


def finish(job, job_id):
    wait_for(lambda: not job.cluster.queued(job_id) or time.sleep(0.3))
    print(job.log.read_text())
    return job.log.read_text()


def witnessed(job, name):
    return [json.loads(path.read_text()) for path in sorted(job.cwd.glob(f"{name}-*.json"))]


def starts(job, rank):
    return [json.loads(each) for each in (job.out / f"starts-{rank}").read_text().splitlines()]


def result(job):
    return json.loads((job.out / "result.json").read_text())


def test_a_task_has_what_srun_alone_gives_it(job):
    srun = ["srun", "-m", "cyclic", "-c2", "--export=ALL,SLURM_OURS=1", sys.executable, "witness.py"]
    script = f"{shlex.join([*srun, 'bare'])} && exec {line(job, *srun, 'ours')}"
    finish(job, sbatch(job, script, *TWO_BY_TWO, "--gpus-per-task=1", "--cpus-per-task=2"))

    bare, ours = (
        [{name: each[name] for name in each.keys() - OF_THE_STEP} for each in witnessed(job, name)]
        for name in ("bare", "ours")
    )
    assert ours == bare
    assert [(each["SLURM_NODEID"], each["CUDA_VISIBLE_DEVICES"]) for each in ours] == [
        *(("0", "0"), ("1", "0"), ("0", "1"), ("1", "1"))
    ]
    assert job.run().state == "succeeded"


def test_one_world_survives_a_killed_rank_and_a_preemption(cluster, job):
    """The second job runs the same script undisturbed, under torchrun."""
    job_id = sbatch(job, f"exec {line(job, 'srun', PYTHON, TASKS, job.out, '--pause', 8, 13)}", *TWO_BY_TWO)

    def wait_at(step):
        job.until(lambda: len(list(job.out.glob(f"waiting-{step}-*"))) == 4)

    wait_at(8)
    time.sleep(1)  # for the node to have seen the rank alive
    victim = starts(job, 3)[0]
    cluster.manage("exec", victim["SLURMD_NODENAME"], "sh", "-c", f"kill -9 {victim['pid']}")
    job.until(lambda: job.classes()[0])
    (job.out / "go-8").touch()
    wait_at(13)
    cluster("sbatch", "--partition=high", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
    job.until(lambda: job.classes()[1])
    (job.out / "go-13").touch()
    finish(job, job_id)

    run = job.run()
    assert (run.state, run.doubts, job.classes()) == ("succeeded", [], ["killed", "preempted", None])
    assert (run.attempts[0].diagnosis.rank, run.attempts[0].diagnosis.host) == (3, victim["SLURMD_NODENAME"])
    assert len([record for record in run.records if isinstance(record, Started)]) == 2
    wait_for(lambda: not job.processes())

    with Job(job.cwd / "torchrun", cluster) as other:
        other.train("nodes=2", "slurm.options.gpus=4", "wait=true", command=[TASKS, other.out], check=0)
        assert result(job) == result(other) and result(job)["world"] == 4
        for rank in range(4):
            names = [f"SLURM_{name}" for name in ("PROCID", "LOCALID", "NODEID", "NTASKS", "TASKS_PER_NODE")]
            (under_torchrun,), under_srun = starts(other, rank), starts(job, rank)[0]
            assert [under_torchrun[name] for name in names] == [under_srun[name] for name in names]


def test_each_attempt_of_an_mpi_job_has_a_step_of_its_own(job):
    """`init` is the first thing that an MPI library says to srun, which accepts it once from each task."""
    init = """
import os, socket, sys
channel = socket.socket(fileno=int(os.environ["PMI_FD"]))
channel.settimeout(20)
channel.send(b"cmd=init pmi_version=1 pmi_subversion=1\\n")
assert b"rc=0" in channel.recv(99)
if os.environ["SLURM_STEP_ID"] == "0":
    raise OSError(5, "Input/output error", "/data/shard-0007.tar")
"""
    ours = line(job, "srun", "--mpi=pmi2", sys.executable, "-c", init)
    finish(job, sbatch(job, f"exec {ours}", *TWO_BY_TWO))
    assert (job.run().state, job.classes()) == ("succeeded", ["io_error", None])

    job.run_dir = job.cwd / "submitted"
    job.train("wait=true", command=["srun", "-n2", "--mpi=pmi2", sys.executable, "-c", init], check=0)
    assert job.classes() == ["io_error", None]


def test_a_run_whose_srun_refuses_an_option_has_failed(job):
    printed = finish(job, sbatch(job, f"exec {line(job, 'srun', '--mpi=pigeons', 'true')}"))

    assert "pigeons" in printed
    assert job.run().state == "failed"


def test_srun_on_the_login_node_makes_a_job_of_its_options(job):
    srun = ["srun", "-N2", "-n", "3", "-J", "mine", "--mem=2G", "-lK", sys.executable, "witness.py", "seen"]
    job(f"run_dir={job.run_dir}", "--", *srun, check=0)

    seen = witnessed(job, "seen")
    assert [each["SLURM_NODEID"] for each in seen] == ["0", "0", "1"]
    assert {(each["SLURM_JOB_NAME"], each["SLURM_MEM_PER_NODE"]) for each in seen} == {("mine", "2048")}


def test_steps_side_by_side_get_a_gpu_each(job):
    wait = "touch $0; until [ -e a -a -e b ]; do sleep 0.1; done; echo $SLURM_STEP_GPUS >$0"
    srun = ["srun", "--exclusive", "-n1", "--gres=gpu:1", "--mem=500M", "sh", "-c", wait]
    lines = [shlex.join(["launch", f"run_dir=run-{name}", "--", *srun, name]) for name in "ab"]
    finish(job, sbatch(job, "{} & {}; wait".format(*lines), "--ntasks=2", "--nodes=1", "--gres=gpu:2"))

    assert {(job.cwd / name).read_text() for name in "ab"} == {"0\n", "1\n"}


def test_launch_can_be_stopped_while_srun_waits_for_its_step(job):
    ours = line(job, "srun", "--exclusive", "true")
    script = (
        f"srun sh -c 'touch busy; sleep 99' & until [ -e busy ]; do sleep 0.1; done; timeout -sINT 5 {ours}"
    )
    finish(job, sbatch(job, f"{script}; kill $!"))

    assert (job.run().state, job.run().attempts) == ("cancelled", [])


def test_a_task_that_is_killed_is_replaced_by_a_new_step(job):
    """The parent of a command's parent is its task."""
    once = (
        '[ $SLURM_STEP_ID$SLURM_PROCID != 01 ] || { kill -9 $(cut -d" " -f4 /proc/$PPID/stat); kill -9 $$; }'
    )
    finish(job, sbatch(job, f"exec {line(job, 'srun', 'sh', '-c', once)}", "--nodes=1", "--ntasks=2"))

    assert (job.run().state, job.classes()) == ("succeeded", ["killed", "node_failure", None])


def test_a_script_that_misses_its_task_is_shown_the_line_with_srun(job):
    command = [sys.executable, "-c", "import os; os.environ['SLURM_PROCID']"]

    assert line(job, "srun", *command) in finish(job, sbatch(job, line(job, *command)))


@pytest.mark.parametrize(
    ("options", "cpus"),
    [(["--ntasks-per-node=2", "--gpus-per-task=1"], "6"), (["--exclusive"], "8")],
    ids=["per task", "exclusive"],
)
def test_all_the_gpus_and_cpus_of_a_job_reach_its_ranks(job, options, cpus):
    script = f"exec {line(job, sys.executable, 'witness.py', 'seen', keys=['nproc=1'])}"
    finish(job, sbatch(job, script, "--nodes=2", *options, "--cpus-per-task=3"))

    names = ("CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK")
    assert [[each[name] for name in names] for each in witnessed(job, "seen")] == [["0,1", cpus, "3"]] * 2


def test_the_lines_that_would_not_make_one_world_are_refused_with_the_one_that_does(job):
    ours = line(job, PYTHON, TASKS, job.out)
    printed = finish(job, sbatch(job, f"srun {ours}; {ours}", *TWO_BY_TWO))

    assert printed.count(line(job, "srun", PYTHON, TASKS, job.out)) == 4 + 1
    assert not job.run_dir.exists()


def test_a_command_that_trains_apart_on_each_node_does_not_finish(job):
    job.train("nodes=2", command=[PYTHON, TASKS, job.out, "--pause=8"], check=0)
    job.result()
    printed = job.job_log()

    assert job.classes() == ["user_error"]
    assert "each trained a model of its own" in printed
    assert f"-- srun {PYTHON} {TASKS}" in printed


def test_a_run_that_goes_on_with_fewer_tasks_says_so(job):
    ours = line(job, "srun", PYTHON, TASKS, job.out, "--pause=8")
    job_id = sbatch(job, f"{ours}; touch {job.out}/go-8; SLURM_NTASKS=1 {ours}", "--nodes=1", "--ntasks=2")
    wait_for((job.out / "waiting-8-1").exists)
    job("stop", job.run_dir, check=0)
    finish(job, job_id)

    assert job.run().state == "succeeded"
    assert "ranks changed from 2 to 1" in job.run().doubts[0]
