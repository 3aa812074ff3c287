"""Who is blamed for a stall, as a table: positions in, a diagnosis out."""

import pytest

from launcher.diagnosis import stacks
from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.stalls import blame, explain, is_deadlock, suspects
from launcher.shared.positions import Collective, Position

SITE = "/env/lib/python3.11/site-packages"
BACKWARD = [(f"{SITE}/torch/autograd/graph.py", 1, "f"), ("/code/train.py", 20, "train")]
BARRIER = [(f"{SITE}/torch/distributed/distributed_c10d.py", 1, "barrier"), ("/code/train.py", 30, "train")]
LOOP = [("/code/data.py", 5, "read"), ("/code/train.py", 10, "train")]
ITEM = [("/code/train.py", 22, "train")]


def at(stack, number=None, size=20, pending=True, of_backward=False, **fields):
    """With a `number`, the rank has a flight recorder whose last entry is that all-reduce."""
    entry = Collective("nccl", "0", number, "all_reduce", [[size]], pending, of_backward=of_backward)
    return {"stack": stack, "collectives": [entry] if number else [], "step": 9, "backwards": 9, **fields}


def ranks(*places):
    return [Position(rank, **fields) for rank, fields in enumerate(places)]


SPINS, IDLE = at(ITEM, 9, is_busy=True), at(LOOP, 8, pending=False)
REDUCES = at(ITEM, 9, of_backward=True, step=10, backwards=10)
LEFT = at([], 8, pending=False, has_left=True)


@pytest.mark.parametrize(
    ("places", "cls", "rank", "facts"),
    [
        ([SPINS, IDLE], "hang", 1, ["culprit"]),
        ([SPINS, SPINS, IDLE, SPINS], "hang", 2, ["culprit"]),
        ([SPINS, {**IDLE, "moves": True}], "hang", 1, ["culprit", "late_rank_works"]),
        ([SPINS, {**IDLE, "is_busy": True}], "hang", 1, ["culprit", "late_rank_busy"]),
        ([SPINS, at(BACKWARD, 9)], "hang", None, ["in_backward"]),
        ([SPINS, at(BACKWARD, 8, pending=False)], "hang", 1, ["culprit"]),
        ([REDUCES, at(BARRIER, 9, size=1)], "desync", 1, []),
        ([REDUCES, at(BARRIER, 9, size=1), at(BARRIER, 9, size=1)], "desync", 0, []),
        ([REDUCES, at(BARRIER, 9, size=1, backwards=10)], "desync", 1, ["skipped_reduction"]),
        ([at(BARRIER, 9, size=1, backwards=None), at([*BARRIER[:1], *BACKWARD], 9)], "desync", 0, []),
        ([LEFT, REDUCES], "desync", 0, []),
        ([LEFT, IDLE], "hang", 1, []),
        # Without a flight recorder.
        ([at(BACKWARD), at(LOOP)], "hang", 1, ["in_backward", "culprit"]),
        ([at([]), at(BARRIER)], "hang", 0, ["culprit"]),
        ([at(ITEM), at(ITEM), at(LOOP)], "hang", 2, ["culprit"]),
        ([at(ITEM, is_busy=True), at(LOOP)], "hang", 1, ["culprit"]),
        ([at(BACKWARD, backwards=10), at(BARRIER)], "desync", 1, []),
        ([at(BARRIER), at(BARRIER)], "hang", None, []),
        ([at(LOOP)], "hang", 0, []),
        ([], "hang", None, []),
    ],
)
def test_blame(places, cls, rank, facts):
    answer = blame(ranks(*places))
    assert (answer.cls, answer.rank, answer.facts) == (cls, rank, facts)


def test_only_what_the_recorders_prove_is_a_deadlock():
    assert is_deadlock(ranks(REDUCES, at(BARRIER, 9, size=1))) and is_deadlock(ranks(LEFT, REDUCES))
    for places in ([SPINS, SPINS], [SPINS, IDLE], [LEFT, IDLE], [at(BACKWARD), at(BARRIER)]):
        assert not is_deadlock(ranks(*places))


def test_a_rank_in_one_long_call_is_no_waiter_while_others_wait_for_it():
    assert [each.rank for each in suspects(ranks(SPINS, {**IDLE, "is_busy": True}))] == [1]


def test_nor_is_it_one_while_another_polls_for_its_result():
    computes, polls = at(ITEM, 8, pending=False, is_busy=True), {**IDLE, "wakes": True}
    assert len(suspects(ranks(computes, polls))) == 2


def test_a_lost_connection_stays_a_network_error_unless_a_rank_has_left():
    lost, raised = Diagnosis("network"), at(BACKWARD, 9, pending=False, has_raised=True)
    assert explain(lost, ranks(raised, raised)) is lost
    assert explain(lost, ranks(raised, at([], 9, pending=False, has_left=True))) is lost
    assert explain(lost, ranks(raised, LEFT)).cls == "desync"


def test_it_quotes_the_users_line_and_groups_the_ranks(tmp_path):
    (tmp_path / "train.py").write_text("while True:\n    wait()\n")
    dump = (
        f'Thread 0x1 (most recent call first):\n  File "{SITE}/tqdm/_monitor.py", line 1 in run\n\n'
        f'Current thread 0x2 (most recent call first):\n  File "{tmp_path}/train.py", line 2 in <module>\n'
    )
    answer = blame(ranks(SPINS, {**IDLE, "stack": stacks.main_thread(dump)}, SPINS))
    assert answer.positions == [
        "rank 1: step 9, last did all_reduce #8, at train.py:2: wait()",
        "ranks 0, 2: step 9, waits in all_reduce #9, at train.py:22: in train",
    ]
