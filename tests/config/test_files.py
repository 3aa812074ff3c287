"""The user's own recipes, policies and site defaults, as people save them."""

import pytest

from launcher.util import yamlfile
from launcher.util.errors import UsageError

RECIPE = """\
about: Ünïcode
command: [train.py, --lr, 1e-4, --amp, no, --at, 4:00:00, 007]
warm: no
grace: 1e2
"""


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode(),
        RECIPE.replace("\n", "\r\n").encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        f"# @package _global_\n---\n{RECIPE}".encode("utf-8-sig"),
    ],
)
def test_a_recipe_means_the_same_however_it_is_saved(shell, content):
    shell.write("conf/launcher/recipe/mine.yaml", content)
    plan = shell.plan("+recipe=mine -- --more")
    assert plan.command == ["train.py", "--lr", "1e-4", "--amp", "no", "--at", "4:00:00", "007", "--more"]
    assert (plan.name, plan.recipe.about, plan.warm, plan.grace) == ("mine", "Ünïcode", False, 100)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("command: x\nenv:\n\tA: 1", "line 3: YAML allows no tab"),
        ("command: x\nnproc: 2\nnproc: 3", "line 3: nproc is set twice"),
        ("command: x\n\nnprocs: 2", "line 3: There is no key nprocs. Did you mean nproc?"),
        ("command: x\nprogres: y", "line 2: There is no key progres. Did you mean progress?"),
        ("command: x\nremedies:\n  fp32: {arg: x}", "line 3: There is no key recipe.remedies.fp32.arg"),
        ("command: x\nnodes: many", "line 2: nodes takes a whole number"),
        ("command: [x,\n  {run_dir}]", "line 2: recipe.command[1] takes text, not a mapping. A placeholder"),
        ("command: [x\nnodes: 2\n", "line 2"),
        ("command: x 'y", "line 1: Cannot split"),
        (b"command: x\nabout: caf\xe9", "line 2: this is not UTF-8"),
        ("- x", "line 1: expected lines of `key: value`"),
        ("command: x\npolicy: exat", "line 2: There is no policy 'exat'. Did you mean exact?"),
        ("about: x", "no command"),
        ("", "no command"),
        ("command: x\nprogress: '('", "not a regular expression"),
        ("command: x\nremedies: {fp23: {}}", "Did you mean fp32?"),
        ("command: x\nadvice: {nan: y}", "no failure class"),
        ("command: x\nneeds: {disk: lots}", "not a size"),
        ("defaults: [absent]\ncommand: x", "absent"),
        ("defaults: [mine]\ncommand: x", "itself"),
        ("a: &a [*a]", "too deeply"),
        ("a: " + "[" * 5000, "too deeply"),
        ("#" * 2_000_000, "larger than"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_mistake_in_a_recipe_is_named(shell, content, expected):
    shell.write("conf/launcher/recipe/mine.yaml", content)
    assert expected in shell.refusal("+recipe=mine")


def test_the_nearer_setting_wins(shell):
    shell.write(
        "home/.config/launcher/site.yaml", "executor: slurm\nslurm: {time: 4:00:00, qos: a, account: a}"
    )
    shell.write("conf/launcher/site.yaml", "policy: exact\nslurm: {qos: b, partition: b, scratch: ~/scratch}")
    shell.write("more/recipe/mine.yaml", "command: train.py\nslurm: {partition: c, gpus: 'a100:4', cpus: 1}")
    plan = shell.plan("--config-dir more +recipe=mine slurm.cpus=2")
    slurm = plan.slurm
    assert (slurm.time, slurm.account, slurm.qos, slurm.partition, slurm.cpus) == (
        "4:00:00",
        "a",
        "b",
        "c",
        2,
    )
    assert (plan.executor, plan.nproc, plan.policy.numerics) == ("slurm", 4, False)
    assert plan.run_dir.startswith(f"{shell.cwd}/home/scratch/mine-")
    here = shell.plan("executor=local policy=default -- train.py")
    assert (here.executor, here.policy.numerics) == ("local", True)
    assert here.run_dir.startswith(f"{shell.cwd}/runs/")


def test_a_policy_states_only_its_differences_and_beats_the_recipes(shell):
    shell.write("conf/launcher/policy/mine.yaml", "min_lr_scale: 1e-4\nladders:\n  nan_loss: [{times: 7}]")
    policy = shell.plan("+recipe=dinov2_vitl policy=mine").policy
    assert (policy.min_lr_scale, [rung.times for rung in policy.ladders["nan_loss"]]) == (1e-4, [7])
    assert policy.ladders["hang"] == shell.plan("-- x").policy.ladders["hang"] != []
    shell.write("conf/launcher/policy/mine.yaml", "defaults: [exact, _self_]\nladders:\n  hang:\n  - time: 2")
    assert "line 4: There is no key policy.ladders.hang[0].time" in shell.refusal("policy=mine -- x")


def test_groups_of_the_users_own(shell):
    shell.write("conf/launcher/executor/big.yaml", "executor: slurm\nnodes: 8")
    shell.write("conf/launcher/experiment/long.yaml", "# @package _global_\nlimits: {attempts: 3}")
    shell.write("conf/launcher/hang/quick.yaml", "timeout: 9")
    shell.write("conf/launcher/recipe/mine.yaml", "defaults: [dinov2_tiny, _self_]\nvars: {steps: 5}")
    shell.write("conf/launcher/site.yaml", "vars: {checkout: /code}")
    plan = shell.plan("executor=big +experiment=long +hang=quick +recipe=mine")
    assert (plan.executor, plan.nodes, plan.limits.attempts, plan.hang.timeout) == ("slurm", 8, 3, 9)
    assert (plan.name, plan.vars["steps"], plan.vars["data"]) == ("mine", "5", "digits")
    assert shell.plan("+recipe=odise").cwd == "/code"
    shell.write("conf/launcher/signatures/mine.yaml")
    assert shell.plan("signatures=/more.yaml -- x").signatures == ["/more.yaml"]


def test_plain_reading(shell):
    assert yamlfile.read(shell.write("a.yaml", "\ufeffa: [1e-4, no, 07:00, 12, true, ~]\r\n")) == {
        "a": [1e-4, "no", "07:00", 12, True, None]
    }
    assert yamlfile.read(shell.write("a.yaml", "")) is None
    for content in ("a: 1\na: 2", "\na: !!python/name:os.system x"):
        with pytest.raises(UsageError, match="line 2"):
            yamlfile.read(shell.write("a.yaml", content))
    with pytest.raises(UsageError, match="Cannot read"):
        yamlfile.read(shell.cwd)


def test_both_views_of_a_file_expand_merge_keys_alike(shell):
    content = "a: &a {x: p, y: p}\nb: &b {<<: *a, y: q}\nc: {<<: [*b, {z: r}], x: r}\nd: *b"
    document = yamlfile.Document(shell.write("a.yaml", content))
    assert document.as_text() == document.as_values()
    assert document.as_text()["c"] == {"x": "r", "y": "q", "z": "r"}
    assert document.as_text()["c"]["y"].origin.endswith("a.yaml, line 2")
