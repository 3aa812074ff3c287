"""The policy as a table: failures in, decisions out, with no process."""

import dataclasses

import pytest
from policies import default_policy

from launcher.diagnosis.classes import CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.policy.check import check
from launcher.policy.decide import decide
from launcher.policy.failures import Failure
from launcher.policy.ladder import Options
from launcher.policy.onset import find_onset
from launcher.policy.remedies import spell
from launcher.policy.rules import Rung
from launcher.util.errors import UsageError

CLUSTER = Options(
    scheduler=True, excludable=lambda: True, obstacle=lambda total: "too much" * (total["more_memory"] > 2)
)


def failure(cls, *facts, related=(), **fields):
    diagnosis = Diagnosis(cls, host="node2", facts=list(facts), related=list(related))
    return Failure(diagnosis, **{"step": 50, "start": 40, "checkpoint": 40, **fields})


def play(failures, options=None, **settings):
    """The decisions, until one stops the run."""
    policy, history, in_force = dataclasses.replace(default_policy(), **settings), [], {}
    for one in failures:
        history.append(dataclasses.replace(one, remedies=in_force))
        history[-1].decision = decision = decide(policy, history, options or Options())
        in_force = decision.remedies
        if decision.action == "stop":
            break
    return [past.decision for past in history]


def steps(decisions):
    return [
        " ".join([one.action, *spell(one.remedies)]) if one.action != "stop" else "stop" for one in decisions
    ]


@pytest.mark.parametrize(
    ("repeated", "expected"),
    [
        (failure("nan_loss"), "rollback lr_scale:0.5|rollback lr_scale:0.2"),
        (
            failure("nan_loss", "half_precision"),
            "rollback lr_scale:0.5|rollback fp32|rollback lr_scale:0.5 fp32|rollback lr_scale:0.2 fp32"
            "|rollback lr_scale:0.2",
        ),
        (
            failure("nan_loss", "half_precision", "sudden", unavailable={"lr_scale": "no optimizer"}),
            "rollback fp32",
        ),
        (failure("ddp_unused_parameters"), "restart find_unused_parameters"),
        (failure("ddp_marked_twice", "checkpointing"), "restart non_reentrant|restart static_graph"),
        (
            failure("ddp_marked_twice", "accumulates", "find_unused_parameters"),
            "restart find_unused_parameters:false",
        ),
        (failure("ddp_graph_changed"), "restart static_graph:false find_unused_parameters"),
        (failure("data_parallel"), "restart ddp|restart one_device"),
        (
            failure("cuda_oom", unavailable={"micro_batch": "no option"}),
            "restart expandable_segments|restart expandable_segments recompute",
        ),
        (
            failure("cuda_oom", "old_allocator", unavailable={"recompute": "no blocks"}),
            "restart micro_batch:0.5|restart micro_batch:0.25",
        ),
        (failure("cuda_oom", "unfragmented", "in_evaluation"), ""),
        (failure("shared_memory"), "restart loader_workers:0.5|restart loader_workers:0"),
        (failure("cuda_error", "cudnn"), "restart|restart cudnn_off|restart launch_blocking"),
        (failure("device_assert"), "restart launch_blocking"),
        (failure("gpu_hardware"), "restart"),
        (failure("hang", "in_backward", "timed_out", "culprit"), "restart|restart|restart"),
        (failure("hang", step=40), "restart|restart|restart"),
        (
            failure("hang", "nccl", step=40),
            "restart|restart nccl_p2p_off|restart nccl_p2p_off|restart nccl_p2p_off",
        ),
        (
            failure("hang", "timed_out", "late_rank_works"),
            "restart timeout_scale:3" + "|restart timeout_scale:9" * 4,
        ),
        (failure("hang", "timed_out", "late_rank_busy"), "restart" + "|restart timeout_scale:3" * 3),
        (failure("desync"), "restart"),
        (failure("native_crash", start=0, checkpoint=0), "restart"),
        (failure("killed", start=0, checkpoint=0), "restart|restart"),
        (failure("desync", "uneven_loaders"), "restart even_loaders|restart even_loaders"),
        (failure("desync", "skipped_reduction"), "restart find_unused_parameters"),
        (failure("user_error", "race"), "restart"),
        (failure("unknown"), "restart"),
        (failure("user_error"), ""),
        (failure("cancelled"), ""),
    ],
)
def test_a_repeated_failure_climbs_its_ladder_and_stops(repeated, expected):
    assert steps(play([repeated] * 20)) == [*filter(None, expected.split("|")), "stop"]


def test_a_policy_from_before_desync_treats_it_as_a_hang():
    assert steps(play([failure("desync")] * 3, ladders={"hang": [Rung(times=2)]})) == ["restart"] * 2 + [
        "stop"
    ]


def test_a_scheduler_adds_rungs():
    assert steps(play([failure("host_oom")] * 5, CLUSTER)) == ["requeue more_memory:2", "stop"]
    first, second = play([failure("killed")] * 2, CLUSTER)
    assert (first.exclude, second.action, second.exclude) == (None, "exclude_node", "node2")


def test_a_cuda_error_that_returns_on_one_node_excludes_it_even_after_progress():
    later = [failure("cuda_error", start=n, checkpoint=n + 90, step=n + 95) for n in (0, 90)]
    assert [(one.action, one.exclude) for one in play(later, CLUSTER)] == [
        ("restart", None),
        ("exclude_node", "node2"),
    ]


def test_a_remedy_that_the_probe_has_refused_does_not_stay_for_a_resume():
    refused = failure("cuda_oom", "unfragmented", unavailable={"recompute": "a", "micro_batch": "b"})
    first, last = play([failure("cuda_oom", "unfragmented"), refused])
    assert (first.remedies, last.action, last.remedies) == ({"recompute": True}, "stop", {})


def test_a_stop_before_the_probe_has_reported_keeps_the_remedies_for_a_resume():
    silent = failure("cancelled", unavailable={"lr_scale": "the probe did not reach the trainer"})
    assert play([failure("nan_loss"), silent])[-1].remedies == {"lr_scale": 0.5}


def test_remedies_of_other_classes_stay_but_a_blocking_attempt_is_one():
    classes = ["ddp_unused_parameters", "device_assert", "io_error"]
    assert steps(play(map(failure, classes)))[1:] == [
        "restart find_unused_parameters launch_blocking",
        "restart find_unused_parameters",
    ]


def test_a_nan_behind_unused_parameters_takes_both_ladders_or_neither():
    hidden = failure("ddp_unused_parameters", related=["nan_loss"], onset=31)
    (decision,) = play([hidden])
    assert (decision.before, decision.remedies) == (31, {"lr_scale": 0.5, "find_unused_parameters": True})
    assert steps(play([hidden], numerics=False)) == ["stop"]


def test_progress_refills_the_ladder_and_keeps_what_brought_it():
    later = [failure("nan_loss", start=n, checkpoint=n + 90, step=n + 95) for n in (0, 90, 180)]
    assert steps(play(later)) == [f"rollback lr_scale:{scale}" for scale in (0.5, 0.25, 0.125)]
    assert steps(play(later, min_lr_scale=0.2))[-1] == "stop"


def test_an_overflow_that_a_lower_rate_only_put_off_gets_fp32():
    later = [failure("nan_loss", "half_precision", start=n, checkpoint=n + 90, step=n + 95) for n in (0, 90)]
    assert steps(play(later))[-1] == "rollback lr_scale:0.5 fp32"


def test_repeats_back_off_until_there_is_progress():
    stuck, beyond = failure("io_error"), failure("io_error", checkpoint=60, step=61)
    assert [decision.delay for decision in play([stuck] * 4 + [beyond])] == [0, 2, 4, 8, 0]


def test_requeues_are_free_only_while_they_bring_checkpoints():
    few = dataclasses.replace(CLUSTER, attempts=2)
    moving = [failure("time_limit", start=n, checkpoint=n + 1, step=n + 9) for n in range(30)]
    assert steps(play(moving, few)) == ["requeue"] * 30
    assert steps(play([failure("time_limit")] * 30, CLUSTER)) == ["requeue", "requeue", "stop"]


def test_a_job_whose_saves_cannot_be_placed_is_requeued_while_it_gets_further():
    few = dataclasses.replace(CLUSTER, attempts=5)
    unplaced = [
        failure("time_limit", start=0, checkpoint=0, further=further) for further in (True, None, False)
    ]
    assert steps(play([unplaced[0]] * 30, few)) == ["requeue"] * 30
    assert steps(play([unplaced[1]] * 30, few)) == ["requeue"] * 4 + ["stop"], "it only may have"
    assert steps(play([unplaced[2]] * 30, few)) == ["requeue"] * 2 + ["stop"]


def test_requeues_stay_free_on_the_way_back_to_a_failing_step():
    moving = [failure("time_limit", start=n, checkpoint=n + 1, step=n + 1) for n in range(9)]
    assert steps(play([failure("io_error", step=1000), *moving], CLUSTER))[1:] == ["requeue"] * 9


def test_a_set_that_has_failed_is_not_tried_again():
    first = failure("nan_loss", "half_precision", remedies={"fp32": True})
    first.decision = decide(default_policy(), [first], Options())
    second = dataclasses.replace(first, remedies=first.decision.remedies, decision=None)
    assert decide(default_policy(), [first, second], Options()).remedies == {"fp32": True, "lr_scale": 0.2}


def test_one_device_replaces_a_ddp_that_was_asked_for():
    asked = failure("data_parallel", remedies={"ddp": True})
    assert decide(default_policy(), [asked], Options()).remedies == {"one_device": True}


def test_a_skipped_rung_is_explained():
    (decision,) = play([failure("nan_loss", "half_precision")], forbid=["lr_scale"])
    assert (decision.remedies, decision.skipped) == (
        {"fp32": True},
        ["learning rate ×0.5: lr_scale is forbidden"],
    )


def test_skipping_batches_must_be_asked_for():
    assert steps(play([failure("nan_loss", onset=44)], allow=["skip_batches"])) == [
        "rollback skip_batches:45-51"
    ]


def test_the_default_policy_covers_every_class():
    check(default_policy())
    assert set(default_policy().ladders) == set(CLASSES) - {"none", "collapse"}  # which takes NaN's


@pytest.mark.parametrize(
    ("ladders", "message"),
    [
        ({"nan_los": []}, "Did you mean nan_loss"),
        ({"hang": [Rung(remedies=["fp23"])]}, "hang, rung 1: .*Did you mean fp32"),
        ({"hang": [Rung(), Rung(when=["suden"])]}, "rung 2: .*Did you mean sudden"),
        ({"hang": [Rung(remedies=["lr_scale:-1"])]}, "positive factor"),
    ],
)
def test_a_mistake_in_a_policy_is_named(ladders, message):
    with pytest.raises(UsageError, match=message):
        check(dataclasses.replace(default_policy(), ladders=ladders))


def test_the_onset_of_a_divergence():
    calm = [2 - step / 100 + 0.02 * (-1) ** step for step in range(100)]
    nan = [float("nan")] * 3
    assert find_onset(list(enumerate(calm + nan, 1))) == (99, True)
    climbing = find_onset(list(enumerate(calm + [1.2**n for n in range(1, 40)] + nan, 1)))
    assert not climbing.sudden and 95 <= climbing.step <= 100
    assert find_onset(list(enumerate(nan))) is None
