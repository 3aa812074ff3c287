"""What is missing, all at once; and the bundled recipes."""

import json
import re
import sys

import pytest

from launcher import command
from launcher.cli import recipes
from launcher.command.attempt_spec import AttemptSpec
from launcher.command.placeholders import PLACEHOLDER
from launcher.config import preflight
from launcher.util.errors import UsageError

PROGRESS = {
    "dinov2_vitl": "Training  [  20/1250]  eta: 1:00  lr: 0.1 (0.1)  total_loss: 9.5 (inf)  x: 1",
    "yolov9_seg": "    20/299    7.51G      1.234      2.345        9.5      1.456     43    640:  5%| 3/60",
    "odise": "d2.utils.events]: eta: 1 day  iter: 20/92188  total_loss: 9.5  loss_ce: 3.1",
    "vissl_clusterfit": "log_hooks.py: 277: Rank: 0; [ep: 0] iter: 20; lr: 0.1; loss: 9.5; btime(ms): 1",
    "yolo_nas": "Train epoch 20:  50%|#| 1/2 [00:01<00:01, PPYoloELoss/loss=9.5, PPYoloELoss/loss_cls=1.2]",
}


def problems(shell, line):
    with pytest.raises(UsageError) as caught:
        preflight.check(shell.launch(line))
    return str(caught.value)


@pytest.mark.parametrize(
    "line",
    ["-- train.py", "-- torchrun -m pkg", "-- sh -c true", "setup=true -- absent", "prefix=env -- inside.py"],
)
def test_nothing_is_missing(shell, line):
    preflight.check(shell.launch(line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-- trian.py", "Did you mean train.py?"),
        ("-- python trian.py", "Did you mean train.py?"),
        ("-- torchrunn train.py", "Did you mean torchrun?"),
        ("-- 'python train.py --x 1'", "without quotes"),
        ("-- ./train.sh", "Make it executable"),
        ("cwd=absent -- train.py", "cwd: there is no folder"),
        ("python=/absent/python -- train.py", "no interpreter /absent/python"),
        ("python=./bare -- train.py", "lacks torch"),
        ("run_dir=train.py/x -- train.py", "is not a folder"),
        ("+vars.x=null -- train.py {x}", "vars.x is not set"),
        ("nodes=2 -- train.py", "executor=slurm"),
        ("prefix=absent -- train.py", "prefix: there is no program"),
        ("hook=absent -- train.py", "hook: there is no program"),
        ("signatures=absent.yaml -- train.py", "signatures: there is no file"),
        ("notify=me@example.org -- train.py", "notify takes URLs"),
        ("+recipe=yolo_nas vars.batch=3 apply=[micro_batch:0.5]", "not a whole number"),
        ("+recipe=odise vars.checkout=.", "holds no tools/train_net.py"),
        ("+recipe=dinov2_vitl recipe.needs.disk=900P", "free"),
        ("-m +vars.x=train,absent -- {x}.py", "absent.py"),
    ],
)
def test_what_is_missing_is_named(shell, line, expected):
    shell.write("train.sh")
    shell.program("bare", f'exec {sys.executable} -S "$@"')
    assert expected in problems(shell, line)


def test_a_dry_run_only_notes_what_this_machine_lacks(shell):
    shell.write("code/dinov2/train/train.py")
    launch = shell.launch("+recipe=dinov2_vitl vars.checkout=code vars.data=. dry_run=true")
    preflight.check(launch)
    assert any("fvcore" in note for note in launch.notes)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("import os; print('noise'); print('problem: no', os.environ['PART'], os.listdir())", "no a ['x']"),
        ("print('no problem: all is well')", None),
        ("raise ImportError('libcuda.so.1')", None),  # the compute nodes may have it
        ("import time; time.sleep(60); print('problem: late')", None),
    ],
)
def test_a_recipes_check_refuses_only_by_what_it_prints(shell, monkeypatch, script, expected):
    if "sleep" in script:
        monkeypatch.setattr("launcher.config.interpreter_checks.PATIENCE", 0.2)
    shell.write("code/x")
    recipe = {"command": "true", "cwd": "code", "vars": {"part": "a"}, "env": {"PART": "{part}"}}
    recipe["needs"] = {"check": str(shell.write("check.py", script))}
    shell.write("conf/launcher/recipe/mine.yaml", json.dumps(recipe))
    if expected:
        assert expected in problems(shell, "+recipe=mine")
    preflight.check(shell.launch("+recipe=mine", *["recipe.needs.check=null"] * bool(expected)))


@pytest.mark.parametrize(("cuda", "is_refused"), [(None, True), ("13.0", False)])
def test_a_torch_for_cpus_is_refused_where_gpus_are_needed(shell, monkeypatch, cuda, is_refused):
    monkeypatch.setattr("launcher.command.machine.gpus", lambda env: 1)
    shell.write("site/torch/version.py", f"cuda = {cuda!r}")
    shell.write("site/torch/__init__.py", "__version__ = '9'\ndef zeros(n): raise AssertionError")
    line = f"env.PYTHONPATH={shell.cwd}/site recipe.needs.gpus=1 dry_run=true -- train.py"
    preflight.check(launch := shell.launch(line))
    assert any("torch 9 is built for CPUs only" in note for note in launch.notes) == is_refused


def test_dinov2_asks_for_its_loaders_cpus_and_keeps_the_sites_keys(shell):
    shell.write("conf/launcher/site.yaml", "slurm: {partition: gpu, cpus_per_gpu: 2}")
    slurm = shell.plan("+recipe=dinov2_vitl").slurm
    assert (slurm.partition, slurm.cpus_per_gpu) == ("gpu", 11)


def test_a_bare_dinov2_lists_everything_and_points_to_the_toy(shell, monkeypatch):
    monkeypatch.setenv("PATH", str(shell.cwd))
    message = problems(shell, "+recipe=dinov2_vitl")
    for word in ("vars.checkout", "vars.data", "python=", "fvcore", "slurm.gpus", "sbatch", "dinov2_tiny"):
        assert word in message
    assert [path.name for path in shell.cwd.iterdir()] == ["train.py"]


@pytest.mark.parametrize("name", PROGRESS)
def test_a_bundled_recipe_fills_every_placeholder_and_reads_its_progress(shell, name):
    required = shell.plan(f"+recipe={name}").recipe.needs.values
    plan = shell.plan(f"+recipe={name} run_dir='\"a[1]\"'", *(f"vars.{key}=x" for key in required))
    invocation = command.render(plan, AttemptSpec(1, "head", 1), 0)
    assert not any(map(PLACEHOLDER.search, [*invocation.argv, *invocation.env.values(), invocation.cwd]))
    assert all(pattern.startswith(f"{shell.cwd}/a[[]1]/out/") for pattern in plan.recipe.checkpoints.patterns)
    match = re.search(plan.recipe.progress, PROGRESS[name])
    assert (match["step"], match["loss"]) == ("20", "9.5")


def test_the_list_of_recipes_outlives_a_broken_one(shell, capsys):
    shell.write("conf/launcher/recipe/broken.yaml", "\tx")
    assert recipes.main([]) == 0
    listing = capsys.readouterr().out
    assert all(f"\n{name}: " in listing for name in (*PROGRESS, "dinov2_tiny"))
    assert "broken: cannot be read" in listing and "needs vars.checkout: a checkout of" in listing
