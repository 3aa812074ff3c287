"""From the command line to plans."""

import dataclasses
import time
from datetime import datetime

import pytest
import yaml

from launcher.config.compose import recompose
from launcher.run.plan import load_plan
from launcher.util.errors import UsageError


def test_defaults_create_nothing_and_differ_between_calls(shell):
    first, second = shell.plan("-- train.py"), shell.plan("-- train.py")
    assert first.run_dir.startswith(f"{shell.cwd}/runs/train-") and first.run_dir != second.run_dir
    assert (first.nodes, first.nproc, first.executor, first.cwd) == (1, 1, "local", str(shell.cwd))
    assert first.policy.restart and first.policy.ladders["nan_loss"]
    assert [path.name for path in shell.cwd.iterdir()] == ["train.py"]


def test_a_plan_survives_its_file(shell):
    plan = shell.plan("run_dir=. +recipe=dinov2_vitl vars.data=x +slurm.options.exclusive=true setup=true")
    plan.save()
    assert load_plan(shell.cwd) == plan


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nprocs=2", "no key nprocs. Did you mean nproc?"),
        ("hang.timout=2", "Did you mean hang.timeout?"),
        ("timeout=2", "Did you mean hang.timeout?"),
        ("slrum.time=2", "Did you mean slurm.time?"),
        ("+lr=0.1", "+vars.lr"),
        ("vars.lr=0.1", "+vars.lr"),
        ("+recipe=dinov2_tiny vars.step=3", "Did you mean vars.steps?"),
        ("nodes=two", "nodes takes a whole number, not 'two'"),
        ("nodes=1.5", "whole number"),
        ("nodes=0", "from 1 to"),
        ("nproc=1e9", "from 1 to"),
        ("nproc=gpu", "no GPU"),
        ("hang.timeout=-1", "negative"),
        ("hang.timeout=nan", "takes a number"),
        ("hang.timeout=0", "more than 0"),
        ("hang=3", "hang.timeout"),
        ("warm=maybe", "true or false"),
        ("name=[a,b]", "not a list"),
        ("+recipe=dinov2_tinny", "Did you mean dinov2_tiny?"),
        ("executor=slurn", "Did you mean slurm?"),
        ("policy=strict", "There are: default, exact, observe"),
        ("policy.forbid=[lr_scal]", "Did you mean lr_scale?"),
        ("apply=[fp23]", "Did you mean fp32?"),
        ("+recipe=dinov2_vitl apply=[plain_attention]", "forbids"),
        ("nproc=1,2", "-m"),
        ("'apply=[fp32'", "Cannot read the override of apply"),
        ("train.py", "goes after `--`"),
        ("stauts", "Did you mean status?"),
        ("--dry-run", "Did you mean dry_run=true?"),
        ("--config-dir nowhere", "no folder nowhere"),
        ("--cfg", "--cfg"),
        ("'~nodes'", "nothing sets it"),
        ("+vars.port=1", "own placeholder"),
        ("+env.A-B=1", "not the name"),
        ("stop_signal=KILL", "SIGTERM"),
        ("limits.bytes=much", "such as 20G"),
        ("limits.deadline=25:00", "takes 8h"),
        ("limits.deadline=2001-01-01T00:00", "has passed"),
        ("run_dir=${HOME}/x", "${oc.env:NAME}"),
        ("run_dir=${run_dir}", "Cannot fill in run_dir"),
        ("name=\udcff", "not UTF-8"),
        ("-m +vars.a=range(1000) +vars.b=range(1000)", "at most"),
        ("-m +vars.a=range(1000000000000)", "at most"),
        ("-m +vars.a=shuffle(range(1000000000000))", "at most 10000"),
        ("-m +vars.a=tag(t,shuffle(int(range(1e18))))", "at most 10000"),
        ("-m +vars.a=sort(range(0,1,1e-300),reverse=true)", "at most 10000"),
        ("-m +vars.a=range(0,5,0)", "cannot be 0"),
        ("-m +vars.a=range(0,5,0.0)", "cannot be 0"),
        ("-m +vars.a=int(range(0,1,0.1))", "cannot be 0"),
        ("-m +vars.a=range(0,1,nan)", "finite"),
        ("-m +vars.a=shuffle(range(inf))", "finite"),
        ("-m +vars.a=int(range(0,inf))", "Cannot read the override of +vars.a"),
        ("-m +vars.a=int(1,nan)", "Cannot read the override of +vars.a"),
        ("-m +vars.a=range(2),range(3)", "sweep inside a sweep"),
        pytest.param("a." * 3000 + "a=1", "nested too deeply", id="a deep key"),
        ("-m +vars.a=interval(0,1)", "no elements"),
        ("-m executor=local,slurm", "whole sweep"),
    ],
)
def test_a_wrong_call_gets_one_short_line(shell, line, expected):
    message = shell.refusal(f"{line} -- train.py")
    assert expected in message
    assert "\n" not in message and len(message) < 250


def test_nothing_to_run(shell):
    assert "nothing to run" in shell.refusal("")
    assert "nothing to run" in shell.refusal("nproc=2 --")


@pytest.mark.parametrize(
    "text",
    [
        "1e-4",
        "1.10",
        "007",
        "1_000",
        "True",
        "no",
        "4:00:00",
        "a b",
        "$(touch x)",
        "é=1&b",
        "a\nb",
        "",
        "it's",
        "float(sqrt(2))",
        pytest.param("9" * 5000, id="more digits than int() reads"),
    ],
)
def test_a_var_keeps_its_spelling(shell, text):
    assert shell.plan("", f"+vars.x={text}", "--", "train.py").vars == {"x": text}


def test_a_var_may_have_dots_in_its_name_and_brackets_in_its_value(shell):
    assert shell.plan("+vars.model.sizes=[1,2] -- x").vars == {"model.sizes": "[1,2]"}


def test_lists_and_urls_as_people_type_them(shell):
    url = "json://localhost:1/x?a=b&c=d"
    assert shell.plan(f"'notify={url}' -- train.py").notify == [url]
    assert shell.plan(f"'notify=[{url},ntfy://t]' -- train.py").notify == [url, "ntfy://t"]
    for spelling in ("[--resume,{checkpoint}]", "--resume {checkpoint}", "['--resume','{checkpoint}']"):
        assert shell.plan("", f"resume_args={spelling}", "--", "x").resume_args == [
            "--resume",
            "{checkpoint}",
        ]
    assert shell.plan("resume_args=[--from={checkpoint}] -- x").resume_args == ["--from={checkpoint}"]
    assert shell.plan("apply=[fp32,lr_scale:0.5] -- x").apply == ["fp32", "lr_scale:0.5"]


def test_interpolation_leaves_the_shell_its_own_variables(shell, monkeypatch):
    monkeypatch.setenv("ROOT", "/scratch")
    setup = "setup=['export A=${PATH}','export B=${X:-${nodes}}','echo ${#a[@]}']"
    plan = shell.plan(
        "nodes=3 +vars.n=${nodes} run_dir=${oc.env:ROOT}/${now:%Y}", setup, "--", "x", "${nodes}"
    )
    assert (plan.run_dir[:11], plan.vars, plan.command) == ("/scratch/20", {"n": "3"}, ["x", "${nodes}"])
    assert plan.setup == ["export A=${PATH}", "export B=${X:-${nodes}}", "echo ${#a[@]}"]


def test_limits_as_people_type_them(shell):
    start = time.time()
    plan = shell.plan("limits.bytes=20G limits.deadline=8h hang.timeout=5m -- x")
    assert (plan.limits.bytes, plan.hang.timeout) == (20 * 10**9, 300)
    assert start - 1 <= plan.limits.deadline - 8 * 3600 <= time.time()
    morning = shell.plan("limits.deadline=7:05 -- x").limits.deadline
    assert f"{datetime.fromtimestamp(morning):%H:%M}" == "07:05"
    assert start < morning <= time.time() + 25 * 3600


def test_a_sweep(shell):
    launch = shell.launch("-m run_dir=s +vars.lr=1e-4,0.1 policy=default,exact limits.bytes=8G -- train.py")
    assert (launch.sweep, launch.root) == (True, f"{shell.cwd}/s")
    assert [plan.run_dir.removeprefix(launch.root) for plan in launch.plans] == [
        *("/0_lr-1e-4_policy-default", "/1_lr-1e-4_policy-exact"),
        *("/2_lr-0.1_policy-default", "/3_lr-0.1_policy-exact"),
    ]
    plan = launch.plans[1]
    assert (plan.swept, plan.limits.bytes) == ({"vars.lr": "1e-4", "policy": "exact"}, 2 * 10**9)
    assert not plan.policy.numerics
    alone = shell.plan("", *plan.arguments)
    assert (alone.vars, alone.policy.numerics, alone.command) == (plan.vars, False, plan.command)


def test_a_sweep_over_text_that_hydra_would_reject(shell):
    assert [plan.vars["x"] for plan in shell.launch("-m +vars.x=é,a=b -- x").plans] == ["é", "a=b"]


def test_ranges(shell):
    def values(text):
        return [plan.vars["x"] for plan in shell.launch(f"-m +vars.x={text} -- x").plans]

    assert values("range(0,1,0.5)") == ["0.0", "0.5"]
    assert values("sort(range(3),reverse=true)") == ["2", "1", "0"]
    shuffled = values("shuffle(range(30))")
    assert shuffled != sorted(shuffled, key=int) == values("range(30)")


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("+vars.api_key=hunter2,b -- x", "0_api_key"),
        ("env.DB_PWD=hunter2,b -- x", "0_env.DB_PWD"),
        ("+vars.k=hunter2,b -- x --password {k}", "0_k"),
        ("+vars.k=hunter2,b env.HF_TOKEN=${vars.k} -- x", "0_k"),
        ("+vars.data=https://h/d?sig=hunter2,b -- x", "0_data"),
        ("notify=ntfy://hunter2,ntfy://b -- x", "0_notify"),
        ("+vars.pass=1,2 -- x", "0_pass-1"),
        ("+vars.metric_key=top1_accuracy,b -- x", "0_metric_key-top1_accuracy"),
    ],
)
def test_a_swept_secret_does_not_name_a_folder(shell, line, folder):
    assert shell.launch(f"-m {line}").plans[0].folder.path.name == folder


@pytest.mark.parametrize(
    "line",
    ["+vars.token=hunter2 name=n-${vars.token} -- x", "-- sh -c 'login --token a/hunter2; python t.py'"],
)
def test_nor_does_a_secret_name_a_run(shell, line):
    plan = shell.plan(line)
    assert "hunter2" not in plan.name + plan.run_dir
    assert recompose(plan, ["env.A_TOKEN=hunter3", "name=m-hunter3"]).name == "m-***"


def test_swept_values_cannot_leave_the_sweeps_folder(shell):
    launch = shell.launch("-m run_dir=s", "+vars.x='../../a','b,c',range", "--", "x")
    assert {plan.folder.path.parent for plan in launch.plans} == {shell.cwd / "s"}
    assert [shell.plan("", *plan.arguments).vars["x"] for plan in launch.plans] == ["../../a", "b,c", "range"]


def test_a_sweep_over_a_learning_rate_forbids_cuts_unless_allowed(shell):
    for key in ("lr", "base_lr", "learning_rate", "lr0"):
        launch = shell.launch(f"-m +vars.{key}=1,2 -- x")
        assert launch.plans[0].policy.forbid == ["lr_scale"] and key in launch.notes[0]
    for line in ("+vars.lr=1,2 policy.allow=[lr_scale]", "+vars.already=1,2", "+vars.lr=1 +vars.seed=1,2"):
        launch = shell.launch(f"-m {line} -- x")
        assert launch.plans[0].policy.forbid == launch.notes == []


def test_cfg_and_help_only_print(shell, capsys):
    assert shell.launch("--cfg job nodes=3 policy=observe") is None
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["nodes"], shown["policy"]["restart"]) == (3, False)
    assert shell.launch("--help") is None
    assert "dinov2_tiny" in capsys.readouterr().out
    assert shell.plan("-- train.py --help -m --cfg job").command[1:] == ["--help", "-m", "--cfg", "job"]


def test_the_users_own_allocation_is_used(shell, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "3", "ENVIRONMENT": "BATCH"}.items():
        monkeypatch.setenv(name, value)
    plan = shell.plan("+recipe=dinov2_vitl")
    assert (plan.executor, plan.nodes) == ("local", 3)
    assert shell.plan("+recipe=dinov2_vitl").run_dir == plan.run_dir  # after a requeue
    assert shell.plan("+recipe=dinov2_vitl -- optim.epochs=1").run_dir != plan.run_dir
    assert shell.plan("-- torchrun --standalone train.py").nodes == 1
    own_job = shell.plan("executor=slurm -- train.py")
    assert (own_job.executor, own_job.nodes) == ("slurm", 1)


def test_resume_changes_only_what_is_named(shell):
    site = shell.write("conf/launcher/site.yaml", "grace: 5\npolicy: {failures: 3}")
    line = "-m +vars.lr=1,2 +vars.x=a +env.A=1 +env.B=2 limits.bytes=2G limits.deadline=8h -- train.py {x}"
    plan = dataclasses.replace(shell.launch(line).plans[0], cwd="/a/snapshot")
    site.write_text("grace: 99")
    assert recompose(plan, []) == plan
    changed = recompose(plan, ["nproc=4", "vars.x=b", "~env.A", "slurm.time=10"])
    assert changed.arguments[-7:] == [
        "nproc=4",
        "vars.x=b",
        "~env.A",
        "slurm.time=10",
        "--",
        "train.py",
        "{x}",
    ]
    assert changed == dataclasses.replace(
        plan,
        **{"nproc": 4, "vars": {"lr": "1", "x": "b"}, "env": {"B": "2"}},
        slurm=dataclasses.replace(plan.slurm, time="10"),
        arguments=changed.arguments,
        source=changed.source,
    )
    again = recompose(changed, ["policy=observe", "executor=slurm"])
    assert (again.nproc, again.executor, again.policy.restart) == (4, "slurm", False)
    assert again.policy.forbid == ["lr_scale"]
    assert recompose(plan, ["policy.allow=[lr_scale]"]).policy.forbid == []
    for wrong in ("run_dir=x", "+recipe=odise", "nprocs=1"):
        with pytest.raises(UsageError):
            recompose(plan, [wrong])


def test_resume_forgets_a_deadline_that_has_passed(shell):
    plan = shell.plan("limits.deadline=8h -- train.py")
    plan.limits.deadline = 1.0
    assert recompose(plan, []).limits.deadline is None
    assert recompose(plan, ["limits.deadline=8h"]).limits.deadline > time.time()
