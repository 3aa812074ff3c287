"""From a command that begins with srun, and from requests for GPUs, to the options of sbatch and srun."""

import pytest

from launcher.command import machine, render
from launcher.command.attempt_spec import AttemptSpec
from launcher.config import slurm_checks
from launcher.executors.slurm import request
from launcher.executors.slurm.granted import as_granted
from launcher.slurm import hardware, site


@pytest.fixture(autouse=True)
def no_cluster(shell):
    """A stand-in for a site, which has nothing to say until a test writes its answers."""
    shell.program("bin/scontrol", f'cat "{shell.cwd}/answer-$2" 2>/dev/null')
    shell.program("bin/sinfo", f'cat "{shell.cwd}/answer-sinfo" 2>/dev/null')
    shell.program("bin/sbatch", "exit 1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{shell.cwd}/bin:/usr/bin:/bin")
        for question in (site.settings, hardware.has_default_cpus_per_gpu, hardware.cpus_per_gpu):
            question.cache_clear()
        yield


@pytest.fixture
def allocation(monkeypatch):
    def enter(**variables):
        for name, value in ({"JOB_ID": 7, "JOB_NUM_NODES": 2} | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


def job(shell, line):
    return set(request.flags(request.resources(shell.plan(line)))) - {"--requeue"}


@pytest.mark.parametrize(
    ("typed", "options"),
    [
        ("-N2 -n 4 --cpus-per-task 8", ["--nodes=2", "--ntasks=4", "--cpus-per-task=8"]),
        ("-ulK --exclusive --wait=60 -W 60 --", ["--unbuffered", "--exclusive"]),
        ("-uc4 --tasks-per-node=2", ["--unbuffered", "--cpus-per-task=4", "--ntasks-per-node=2"]),
        ("--no-container-mount-home --of-a-plugin x", ["--no-container-mount-home", "--of-a-plugin=x"]),
        ("--comment '$(touch x) -- y'", ["--comment=$(touch x) -- y"]),
    ],
)
def test_the_command_begins_where_srun_would_find_it(shell, allocation, typed, options):
    allocation()
    plan = shell.plan(f"-- srun {typed} bash train.sh -n 3 -- x")

    assert (plan.srun, plan.command, plan.has_tasks) == (
        options,
        ["bash", "train.sh", "-n", "3", "--", "x"],
        True,
    )


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("-- srun -N2", "names no command"),
        ("-- srun -N", "needs a value"),
        ("-- srun -Y python train.py", "no option -Y"),
        ("-- srun -Ntwo python train.py", "nodes"),
        ("-- srun --multi-prog x.conf", "same command"),
        ("-- srun -n1 a : -n2 b", "heterogeneous"),
        ("nodes=3 -- srun -N2 python train.py", "srun command says 2"),
    ],
)
def test_an_srun_line_that_cannot_be_supervised_is_named(shell, line, named):
    assert named in shell.refusal(line)


def test_its_paths_keep_their_meaning(shell, allocation):
    allocation()
    plan = shell.plan("-- srun -D code -o logs/%t.out -e none --task-prolog=hello python train.py")

    assert plan.cwd == f"{shell.cwd}/code"
    assert plan.srun == ["--error=none", f"--output={shell.cwd}/code/logs/%t.out", "--task-prolog=hello"]


def test_srun_torchrun_is_one_supervisor_on_each_node(shell, allocation):
    allocation()
    plan = shell.plan("-- srun -n2 -c8 torchrun --nnodes 2 --nproc-per-node 4 --rdzv-id 1 train.py")

    assert (plan.has_tasks, plan.nodes, plan.nproc, plan.command) == (False, 2, 4, ["train.py"])
    assert {"--ntasks-per-node=1", "--cpus-per-task=8"} <= set(request.srun(plan))


def test_outside_an_allocation_srun_makes_a_job_and_waits(shell):
    launch = shell.launch("-- srun -p gpu -n 16 --mem=8G --cpu-bind=none python train.py")
    (plan,) = launch.plans

    assert (plan.executor, launch.wait) == ("slurm", True)
    asked = request.resources(plan, memory_scale=2)
    assert (asked["partition"], asked["ntasks"], asked["mem"]) == ("gpu", "16", "16384M")
    assert asked.keys().isdisjoint({"nodes", "cpu-bind"})
    assert "--cpu-bind=none" in request.srun(plan) and "--mem=8G" not in request.srun(plan)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "nodes=2 slurm.gpus=4 -- srun python train.py",
            "nodes=2 ntasks-per-node=4 cpus-per-task=6",
        ),
        ("slurm.gpus=4 -- srun accelerate launch train.py", "ntasks-per-node=1 cpus-per-task=24"),
        ("nproc=2 slurm.cpus=16 -- srun python train.py", "ntasks-per-node=2 cpus-per-task=8"),
        ("-- srun -n8 --gpus-per-task=1 python train.py", "ntasks=8 cpus-per-gpu=6"),
        ("-- srun -N2 -n8 --gres=gpu:4 python train.py", "ntasks=8 cpus-per-task=6"),
        ("-- srun -n8 --gres=gpu:4 python train.py", "ntasks=8 cpus-per-gpu=6"),
        ("-- srun -N2 --ntasks-per-gpu=1 -G8 python train.py", "cpus-per-gpu=6"),
        ("slurm.gpus=a100:2 -- train.py", "ntasks-per-node=1 cpus-per-task=12"),
        ("slurm.gpus=2 slurm.cpus_per_gpu=10 -- train.py", "cpus-per-task=20"),
        ("nodes=2 slurm.options.gpus=a100:8 -- train.py", "gpus-per-node=a100:4 cpus-per-task=24"),
        ("nproc=4 slurm.options.gpus-per-task=1 -- train.py", "gpus-per-task=4 cpus-per-gpu=6"),
    ],
)
def test_the_job_has_the_tasks_and_several_cpus_for_each_gpu(shell, line, expected):
    asked = job(shell, f"executor=slurm {line}")

    assert {f"--{option}" for option in expected.split()} <= asked
    assert len([option for option in asked if option.startswith("--cpus")]) == 1


@pytest.mark.parametrize("options", ["-N2 --gres=gpu:2", "-w node2,node3"])
def test_a_line_that_counts_no_tasks_has_one_on_each_node_as_without_us(shell, options):
    assert not [each for each in job(shell, f"-- srun {options} python train.py") if "ntasks" in each]


def test_no_more_cpus_are_asked_for_than_a_gpu_has_in_the_partition(shell):
    shell.write("answer-sinfo", "cpu*|2|(null)\nsmall|8|gpu:t4:4(S:0)\nbig|96|gpu:8\n")

    assert "--cpus-per-task=4" in job(shell, "executor=slurm slurm.partition=small slurm.gpus=2 -- train.py")
    assert "--cpus-per-task=12" in job(shell, "executor=slurm slurm.partition=big slurm.gpus=2 -- train.py")


def test_the_sites_default_for_each_gpu_stands(shell):
    shell.write(
        "answer-show", "PartitionName=gpu Default=YES JobDefaults=DefCpuPerGPU=12\nPartitionName=old\n"
    )

    assert job(shell, "executor=slurm slurm.gpus=2 -- train.py") == {
        *("--nodes=1", "--ntasks-per-node=1", "--gres=gpu:2")
    }
    assert "--cpus-per-task=12" in job(shell, "executor=slurm slurm.partition=old slurm.gpus=2 -- train.py")


def test_auto_counts_the_gpus_on_the_node_and_a_number_stands(shell, allocation, monkeypatch):
    auto, given = (
        shell.plan(f"executor=slurm slurm.options.gpus-per-socket=2 {keys} -- train.py")
        for keys in ("", "nproc=3")
    )
    allocation()
    monkeypatch.setattr(machine, "_installed_gpus", lambda: 8)
    assert as_granted(auto).nproc == 1  # the node's GPUs are not the job's

    allocation(GPUS_ON_NODE=4)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0,1,2,3")
    assert (as_granted(auto).nproc, as_granted(given).nproc) == (4, 3)


def test_amd_gpus_are_those_that_can_be_opened(shell, monkeypatch):
    """A stand-in for the driver's files: a CPU, and two GPUs of which a container shows one."""
    for node, (simd, minor) in enumerate([(0, 0), (440, 128), (440, 129)]):
        shell.write(f"nodes/{node}/properties", f"simd_count {simd}\ndrm_render_minor {minor}\n")
    shell.write("dri/renderD129")
    monkeypatch.setattr(machine, "ROCM_NODES", shell.cwd / "nodes")
    monkeypatch.setattr(machine, "RENDER_DEVICES", shell.cwd / "dri")

    assert machine._amd_gpus() == 1


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        ("accelerate launch train.py --lr 1", True),
        ("deepspeed train.py --lr 1", True),
        ("accelerate launch --num-machines 2 --machine_rank {node_rank} train.py", False),
        ("deepspeed --no_ssh --node_rank {node_rank} train.py", False),
    ],
)
def test_a_launcher_that_is_not_told_of_the_other_nodes_is_refused(shell, command, is_refused):
    problems = slurm_checks.missing(shell.plan(f"executor=slurm nodes=2 -- {command}"))

    assert len(problems) == is_refused
    assert all("`launch executor=slurm nodes=2 -- train.py --lr 1`" in problem for problem in problems)


@pytest.mark.parametrize(
    ("script", "is_refused"),
    [
        ("module load cuda\r\n  time OMP_NUM_THREADS=1 srun \\\n python train.py", True),
        ("cd code && srun python train.py", True),
        ("# was: srun python train.py\necho no srun here\npython train.py", False),
        ('[ "$NODE_RANK" = 0 ] && srun python train.py', False),
    ],
)
def test_a_shell_script_that_would_call_srun_on_each_node_is_refused(shell, allocation, script, is_refused):
    allocation(NTASKS=4)
    shell.write("job.sh", script)

    for command in (["bash", "-e", "job.sh"], ["./job.sh"], ["sh", "-c", script]):
        assert len(slurm_checks.missing(shell.plan("--", *command))) == is_refused


def test_a_word_before_srun_is_refused(shell, allocation):
    allocation()
    (problem,) = slurm_checks.missing(shell.plan("warm=false -- time -p srun -n4 python train.py"))

    assert problem.endswith("launch warm=false -- srun -n4 python train.py")


def test_tasks_keep_slurms_variables_and_get_no_rendezvous_of_ours(shell, allocation):
    allocation(NTASKS=4)
    invocation = render(shell.plan("-- srun python train.py"), AttemptSpec(1, "node1", 1234), 0)

    assert not [name for name in invocation.unset if name.startswith(("SLURM", "PMI"))]
    assert "MASTER_PORT" not in invocation.env
