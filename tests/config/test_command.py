"""From a plan to the process that is started."""

import json
import shlex
import subprocess
import sys

import pytest

from launcher import command
from launcher.checkpoints.schema import Checkpoint
from launcher.command import switches
from launcher.command.attempt_spec import AttemptSpec

AWKWARD = [
    "",
    "${x}",
    "${run_dir}",
    "{unknown}",
    '{"a": 1}',
    "$(touch x) `y`",
    "a\nb",
    "it's",
    "--",
    "--n",
    "*",
]
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


def render(plan, node=0, **orders):
    return command.render(plan, AttemptSpec(2, "head", 1234, **orders), node)


def run(plan, invocation):
    argv, env = command.wrap_in_shell(plan, invocation)
    return subprocess.run(argv, env=env, cwd=invocation.cwd, capture_output=True, text=True)


def parts(argv):
    """torchrun's options, and the trainer's words."""
    return argv[3 : argv.index("--")], argv[argv.index("--") + 1 :]


@pytest.mark.parametrize(
    ("line", "nproc", "kept", "words"),
    [
        ("nproc=3 -- train.py -x", 3, [], ["train.py", "-x"]),
        ("-- torchrun train.py --nnodes 5", 1, [], ["train.py", "--nnodes", "5"]),
        ("nproc=2 -- torchrun train.py", 2, [], ["train.py"]),
        ("-- torchrun --standalone --nproc 2 --max-restarts=3 --master_port 5 train.py", 2, [], ["train.py"]),
        ("+vars.n=4 -- torchrun --nproc_per_node={n} --rdzv-endpoint h:1 -m pkg", 4, ["--module"], ["pkg"]),
        ("-- torchrun --exit-barrier-timeout 9 x", 1, ["--exit_barrier_timeout=9"], ["x"]),
        (
            "-- torchrun -t 3 --no-python --new-option=1 sh x",
            1,
            ["--tee=3", "--no_python", "--new-option=1"],
            ["sh", "x"],
        ),
        (
            "-- python -u -m torch.distributed.launch --use-env --nproc-per-node=2 train.py",
            2,
            [],
            ["train.py"],
        ),
    ],
)
def test_torchrun_keeps_its_meaning_but_not_its_ports_and_restarts(shell, line, nproc, kept, words):
    argv = render(shell.plan(line), node=1).argv
    assert argv[1:3] == ["-m", "torch.distributed.run"]
    ours = "--nnodes=1 --nproc_per_node={} --rdzv_backend=static --node_rank=1 --master_addr=head"
    ours += " --master_port=1234 --max_restarts=0 --monitor_interval=0.02"
    assert parts(argv) == (ours.format(nproc).split() + kept, words)


def test_torchruns_own_variables(shell, monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "8")
    assert [shell.plan(f"-- torchrun {option} x").nproc for option in ("", "--nproc=2")] == [8, 2]
    assert render(shell.plan("grace=2m -- train.py")).env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "120"


def test_the_old_launcher_still_passes_local_rank(shell):
    assert render(shell.plan("-- python -m torch.distributed.launch x")).argv[2] == "torch.distributed.launch"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nproc=4 -- torchrun --nproc-per-node=2 x", "the torchrun command says 2"),
        ("-- torchrun --nproc-per-nod3=2 x", "Did you mean --nproc-per-node?"),
        ("-- torchrun --nproc-per-node=two x", "whole number"),
        ("-- torchrun --nproc-per-node=2", "names no script"),
        ("-- torchrun --nnodes", "needs a value"),
    ],
)
def test_a_wrong_torchrun_command(shell, line, expected):
    assert expected in shell.refusal(line)


def test_ranks_follow_the_gpus(shell, monkeypatch):
    monkeypatch.setattr("launcher.command.machine._installed_gpus", lambda: 8)
    assert shell.plan("-- train.py").nproc == shell.plan("-- torchrun --nproc-per-node=gpu x").nproc == 8
    assert shell.plan("-- torchrun train.py").nproc == 1
    assert shell.plan("-- CUDA_VISIBLE_DEVICES=2,3 torchrun --nproc-per-node=auto train.py").nproc == 2


def test_the_interpreter_is_the_one_that_the_command_meant(shell, monkeypatch):
    shell.write("env/bin/torchrun", "#!/other/python3.9\n").chmod(0o755)
    shell.program("env/bin/python", "")
    assert shell.plan("-- env/bin/torchrun x").python == "/other/python3.9"
    monkeypatch.setenv("PATH", f"{shell.cwd}/env/bin")
    assert shell.plan("-- torchrun x").python == "/other/python3.9"
    assert shell.plan("-- python x").command[0] == f"{shell.cwd}/env/bin/python"
    assert shell.plan("-- train.py").python == sys.executable
    assert render(shell.plan("python=/p -- torchrun x")).argv[0] == "/p"
    assert render(shell.plan("python=/p -- python x")).argv == ["/p", "x"]
    assert shell.plan("'prefix=apptainer exec x.sif' -- train.py").python == "python3"


@pytest.mark.parametrize(
    "around", ["", "'setup=export A=$((1 + 1))'", "setup=true 'prefix=env -i PATH=/bin:/usr/bin'"]
)
def test_every_other_byte_arrives_as_typed(shell, around, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    places = ["{run_dir}", "{node_rank}@{master_addr}:{port}", "{v}", "{nproc}{checkpoint}"]
    words = ["--", sys.executable, "-S", "-c", SHOW, *AWKWARD, *places]
    plan = shell.plan(f"'run_dir=a b' {around} +vars.v={{port}}", "+env.E=$(x) 'y'", *words)
    arguments, env = json.loads(run(plan, render(plan, node=1)).stdout)
    assert arguments == [*AWKWARD, f"{shell.cwd}/a b", "1@head:1234", "{port}", "{nproc}{checkpoint}"]
    assert (env["E"], env["LAUNCHER_ATTEMPT"]) == ("$(x) 'y'", f"{shell.cwd}/a b/attempts/002")
    assert env["PYTHONPATH"] == str(command.package(plan) / "probe" / "boot")
    assert "SLURM_NTASKS" not in env
    assert (env.get("A") == "2") == ("export" in around)


def test_the_real_torchrun_passes_them_on_too(shell):
    from torch.distributed.run import parse_args

    parsed = parse_args(render(shell.plan("nproc=2 -- train.py", *AWKWARD)).argv[3:])
    assert (parsed.training_script, parsed.training_script_args) == ("train.py", AWKWARD)
    assert (parsed.nproc_per_node, parsed.master_port, parsed.max_restarts) == ("2", 1234, 0)


def test_setup_may_activate_another_python_and_reset_the_path(shell):
    shell.program("env/python", 'echo "activated $PYTHONPATH"')
    activate = shlex.quote("setup=['PATH=$PWD/env:$PATH','export PYTHONPATH=/site']")
    plan = shell.plan(f"{activate} +env.PYTHONPATH=/code -- train.py")
    assert run(plan, render(plan)).stdout == f"activated {command.package(plan)}/probe/boot:/code:/site\n"
    shell.program("chosen", "echo chosen")
    plan = shell.plan(f"{activate} python=./chosen -- train.py")
    assert run(plan, render(plan)).stdout == "chosen\n"


def test_a_failed_setup_line_starts_nothing(shell):
    plan = shell.plan("\"setup=[true,'(exit 3)']\" -- echo started")
    result = run(plan, render(plan))
    assert (result.returncode, result.stdout) == (3, "")
    assert "setup line 2 failed" in result.stderr


def test_under_a_prefix_the_probe_is_in_the_runs_folder(shell):
    plan = shell.plan("run_dir=run prefix=env -- x")
    command.copy_probe(plan)
    command.copy_probe(plan)
    assert (shell.cwd / "run/probe/launcher/probe/boot/sitecustomize.py").is_file()
    imports = "import launcher.probe.install, launcher.checkpoints.schema; print(launcher.__file__)"
    found = subprocess.check_output(
        [sys.executable, "-S", "-c", imports], cwd=shell.cwd / "run/probe", text=True
    )
    assert found.startswith(str(shell.cwd))


def test_what_the_trainer_sees_of_slurm_and_of_the_other_nodes(shell, monkeypatch):
    plans = [shell.plan(line) for line in ("-- train.py", "-- python train.py", "nodes=2 -- python train.py")]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    ranks, alone, per_node = (render(plan, node=1) for plan in plans)
    assert "SLURM_JOB_ID" in ranks.unset and ranks.env["LAUNCHER_JOB_ID"] == "7"
    assert "SLURM_JOB_ID" not in alone.unset and "MASTER_PORT" not in alone.env
    assert [per_node.env[name] for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")] == [
        "head",
        "1234",
        "1",
    ]


def test_resume_args_wait_for_a_checkpoint(shell):
    plan = shell.plan("'resume_args=--resume {checkpoint}' -- sh x")
    assert render(plan).argv == ["sh", "x"]
    assert render(plan, checkpoint=Checkpoint("1", 5, "/a b/{port}")).argv[2:] == ["--resume", "/a b/{port}"]


def test_ddp_puts_a_python_command_under_torchrun(shell):
    plan = shell.plan("nproc=2 -- python -u train.py a")
    options, words = parts(render(plan, remedies={"ddp": True}).argv)
    assert "--nproc_per_node=2" in options and words == ["train.py", "a"]
    assert render(plan, remedies={"ddp": True, "one_device": True}).argv == plan.command


def test_a_remedy_goes_to_the_recipe_or_to_the_probe_and_never_both(shell, monkeypatch):
    recipe = """
command: python train.py --batch 8 --batch=6 --accumulate 1 lr=1e-3
remedies:
  micro_batch: {multiply: --batch, divide: --accumulate}
  lr_scale: {multiply: lr, env: {SCALE: "{value}"}}
  static_graph: {args: --static}
  ddp: {args: --ddp}
"""
    shell.write("conf/launcher/recipe/mine.yaml", recipe)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    plan = shell.plan("+recipe=mine")
    remedies = {
        "micro_batch": 0.5,
        "lr_scale": 0.2,
        "static_graph": False,
        "ddp": True,
        "expandable_segments": True,
    }
    invocation = render(plan, remedies=remedies)
    assert invocation.argv[1:] == shlex.split("train.py --batch 8 --batch=3 --accumulate 2 lr=0.0002 --ddp")
    assert invocation.env["SCALE"] == "0.2"
    assert invocation.env["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:True"
    assert command.for_probe(plan, remedies) == {"static_graph": False}
    assert switches.obstacle(plan, remedies) is None
    assert "1.5 is not a whole number" in switches.obstacle(plan, {"micro_batch": 0.25})


def test_the_restart_path_does_not_import_hydra():
    code = "import sys, launcher.command, launcher.util.yamlfile; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"hydra", "omegaconf", "torch"} & set(modules)


def test_the_description_says_which_braces_are_filled_later(shell):
    program = ["--", sys.executable, "-c", "pass"]
    assert command.describe(shell.plan("", *program, "{port}"))[-1] == "filled in at each start: {port}"
    assert command.describe(shell.plan("", *program, "{other}"))[-1].startswith("command: ")
