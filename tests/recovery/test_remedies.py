"""Unedited scripts that really fail, on two real ranks."""

import json

import pytest
from harness import TOY

DIVERGING = ["--lr", "1.8", "--warmup", "60", "--steps", "300"]


def train(launch, *flags, overrides=(), check=0):
    return launch.train(
        *overrides, command=["torchrun", "--nproc-per-node=2", TOY, launch.out, *flags], check=check
    )


def assert_trained(launch, classes, remedies):
    result = json.loads((launch.out / "result.json").read_text())
    assert result["finite"] and result["loss"] < result["untrained"] / 4
    assert launch.classes() == [*classes, None]
    last = launch.run().last
    assert last.began.remedies == remedies
    assert sorted(last.finished.applied) == sorted(remedies)
    assert last.finished.watched and last.finished.resumed is not False


@pytest.mark.parametrize(
    ("flags", "classes", "remedies"),
    [
        ([*DIVERGING, "--raise-on-nan"], ["nan_loss"], {"lr_scale": 0.5}),
        (DIVERGING, ["nan_loss"], {"lr_scale": 0.5}),
        (["--half", "--lr", "0.5"], ["nan_loss"], {"bf16": True}),
        (
            [*DIVERGING, "--starve"],
            ["ddp_unused_parameters"],
            {"lr_scale": 0.5, "find_unused_parameters": True},
        ),
    ],
    ids=["raises", "silent", "overflows", "starves-a-branch"],
)
def test_a_nan_is_rolled_back(launch, flags, classes, remedies):
    train(launch, *flags)
    assert_trained(launch, classes, remedies)
    first, second = launch.run().attempts
    assert 0 < second.began.checkpoint.step <= first.finished.onset < first.finished.step
    assert launch.run().numerics_changed


@pytest.mark.parametrize(
    ("flags", "classes", "remedies"),
    [
        (["--unused"], ["ddp_unused_parameters"], {"find_unused_parameters": True}),
        (["--twice"], ["ddp_marked_twice"], {"non_reentrant": True}),
        (
            ["--twice", "--unused"],
            ["ddp_marked_twice", "ddp_unused_parameters"],
            {"non_reentrant": True, "find_unused_parameters": True},
        ),
        (
            ["--unused", "--static-graph"],
            ["ddp_graph_changed"],
            {"static_graph": False, "find_unused_parameters": True},
        ),
    ],
    ids=["unused", "twice", "both", "static-graph"],
)
def test_a_ddp_error_is_remedied(launch, flags, classes, remedies):
    train(launch, "--lr", "0.5", *flags)
    assert_trained(launch, classes, remedies)
    assert not launch.run().numerics_changed


@pytest.mark.parametrize(
    ("fault", "cls", "line"),
    [("label", "index_out_of_range", "cross_entropy("), ("key-error", "user_error", '["label"]')],
)
def test_a_bug_on_rank_1_stops_at_once(launch, fault, cls, line):
    result = train(launch, f"--fault={fault}@3:1", check=1)
    (attempt,) = launch.run().attempts
    assert (attempt.diagnosis.cls, attempt.diagnosis.rank) == (cls, 1)
    assert "toy.py" in attempt.diagnosis.where and line in attempt.diagnosis.where
    assert attempt.diagnosis.where in result.err
    assert "Traceback" in launch.run_dir.joinpath("attempts", "001", "rank-1.err").read_text()


def test_warm_and_cold_recoveries_give_the_same_weights(launch):
    digests = []
    for warm in ("true", "false"):
        launch.run_dir, launch.out = launch.cwd / f"run-{warm}", launch.cwd / f"out-{warm}"
        train(launch, *DIVERGING, "--unused", overrides=[f"warm={warm}"])
        digests.append(json.loads((launch.out / "result.json").read_text())["digest"])
        assert launch.run().last.finished.start == ("warm" if warm == "true" else "cold")
    assert digests[0] == digests[1]
