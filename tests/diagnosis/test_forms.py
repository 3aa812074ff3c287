"""However a log was saved, and however long it is, the answer stays the same."""

import gzip
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import (
    DURING,
    OOM,
    PEER,
    WATCHDOG,
    diagnose,
    of_rank,
    prefixed,
    slurm,
    steps,
    torchrun_report,
    traceback,
)

from launcher.diagnosis import catalogue, excerpt, text
from launcher.diagnosis.classes import CLASSES

few = settings(derandomize=True, deadline=None, max_examples=150, database=None)

LOGS = [
    (steps(0, 5) + traceback(OOM) + torchrun_report(0), "cuda_oom"),
    (traceback("KeyError: 'x'", caught=True) + DURING + traceback(PEER) + torchrun_report(1), "user_error"),
    (steps(0, 5) + "NaN detected\n" + traceback("AssertionError") + torchrun_report(0), "nan_loss"),
    (traceback(PEER) + torchrun_report(1, -9), "killed"),
    (steps(0, 5) + WATCHDOG + torchrun_report(2, -6), "hang"),
    (steps(0, 5) + slurm("DUE TO PREEMPTION "), "preempted"),
    (traceback(OOM, caught=True) + steps(0, 5) + "Training complete\n", "none"),
]
PREFIXES = [
    "",
    "    ",
    "> ",
    " 3: ",
    "trainer-1  | ",
    "2025-01-02T03:04:05.678Z ",
    "[default1]:",
    "[1,0]<stderr>:",
]
EDITS = [
    lambda log: log,
    lambda log: log.replace("\n", "\r\n"),
    lambda log: log.replace("\n", "\r"),
    lambda log: re.sub(r"(\w+Error|File|step)", "\x1b[1;35m\\1\x1b[0m", log),
    lambda log: re.sub(r"(?m)^ +", "", log),
    lambda log: log.replace("\n", "\n\n"),
    lambda log: " 10%|█  | 1/10 [00:01]\r 20%|██ | 2/10 [00:02]" + log,
    lambda log: log.rstrip("\n"),
]
ENCODINGS = [
    str.encode,
    lambda log: log.encode("utf-8-sig"),
    lambda log: log.encode("utf-16"),
    lambda log: ("\ufeff" + log).encode("utf-16-be"),
    lambda log: b"caf\xe9 \xff\n" + log.encode(),
    lambda log: b"\0" * 50_000 + log.encode(),
]


@few
@given(*map(st.sampled_from, (LOGS, PREFIXES, EDITS, ENCODINGS, [bytes, gzip.compress])))
def test_saving_leaves_the_class(case, prefix, edit, encode, pack):
    log, wanted = case
    assert diagnose(pack(encode(edit(prefixed(prefix, log))))).cls == wanted


@pytest.mark.parametrize(("log", "wanted"), LOGS, ids=[wanted for _, wanted in LOGS])
def test_lost_line_breaks_leave_the_class(log, wanted):
    assert diagnose(" ".join(log.split())).cls == wanted


@few
@given(st.randoms(use_true_random=False), st.booleans())
def test_interleaving_leaves_class_and_rank(random, labelled):
    outputs = [traceback(PEER), traceback("KeyError: 'x'"), traceback(PEER)]
    ranks = [
        (of_rank(r, out) if labelled else out).splitlines(keepends=True) for r, out in enumerate(outputs)
    ]
    turns = [rank for rank in ranks for _ in rank]
    random.shuffle(turns)
    answer = diagnose("".join(rank.pop(0) for rank in turns) + torchrun_report(0))
    assert answer.cls == "user_error"
    assert answer.rank == 1 or not labelled


FRAGMENTS = [line.encode() for log, _ in LOGS for line in log.splitlines(keepends=True)]
FRAGMENTS += [
    b"Original Traceback (most recent call last):\n",
    b"\x1f\x8b",
    b"\xff\xfe",
    b"\x1b[",
    "│ ❱".encode(),
]


@few
@given(st.lists(st.binary(max_size=30) | st.sampled_from(FRAGMENTS), max_size=30))
def test_arbitrary_bytes_get_an_answer(pieces):
    answer = diagnose(b"".join(pieces))
    assert answer.cls in CLASSES
    assert all(line.text.isprintable() for line in answer.evidence)


@pytest.mark.parametrize(
    ("data", "words"), [(b"", "empty"), (b" \n", "empty"), (bytes(range(256)) * 9, "binary")]
)
def test_what_is_no_log_is_named(data, words):
    answer = diagnose(data)
    assert answer.cls == "unknown" and words in answer.summary


def test_a_truncated_archive_gives_what_it_holds():
    assert diagnose(gzip.compress((traceback(OOM) + "note\n" * 9).encode())[:-10]).cls == "cuda_oom"


@pytest.mark.parametrize("shift", [-150, -30, -5, 0])
def test_a_cause_deep_in_a_long_log_keeps_its_line_number(shift):
    before = "note\n" * ((20 * text.BLOCK + shift - len(traceback(""))) // 5)
    log = before + traceback(OOM) + "note\n" * 4 * text.BLOCK + WATCHDOG
    answer = diagnose(log)
    assert answer.cls == "cuda_oom"
    assert log.split("\n")[answer.evidence[-1].number - 1] == OOM


def test_progress_that_was_left_out_still_counts():
    quiet = ("." * 999 + "\n") * 200
    assert diagnose(traceback(OOM, caught=True) + quiet + steps(0, 9000) + quiet).cls == "none"


def test_what_is_kept_does_not_grow_with_the_log():
    block = (traceback(OOM, caught=True) + steps(0, 800)).encode()
    kept = [sum(len(p.text) for p in excerpt.passages([block] * n, catalogue.load())) for n in (50, 500)]
    assert kept[0] == kept[1] < 15 * len(block)


@pytest.mark.parametrize("filler", ["a", " ", "1", "a.", 'File "', "[rank1]:", "\x1b[", "loss ", "1/"])
def test_one_long_line(filler):
    answer = diagnose(f"start {filler * (60_000 // len(filler))} {OOM} {filler * 500}")
    assert answer.cls == "cuda_oom"
    assert "out of memory" in answer.summary and len(answer.summary) < 500


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_a_long_line_is_never_cut_inside_a_token(before):
    """Only a whole token can be recognised and masked."""
    token = "Q7" * 20
    for gap in range(0, 500, 10):
        words = ["a " * 200, token, "b " * (gap // 2), "No space left on device", "c " * 200]
        answer = diagnose(" ".join(words if before else reversed(words)) + "\n")
        assert "No space left" in answer.summary
        for shown in (answer.summary, *(line.text for line in answer.evidence)):
            assert not {"Q", "7"} & set(shown.replace(token, "")), gap


def test_a_long_line_of_source_is_never_cut_inside_a_token():
    source = f"login({'a, ' * 90}token='{'Q7' * 20}')"
    frame = f'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    {source}\n'
    answer = repr(diagnose(frame + "KeyError: 'name'\n"))
    assert "login(a, " in answer and "Q7" not in answer.replace("Q7" * 20, "")
