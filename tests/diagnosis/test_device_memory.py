"""The facts and the advice that an out-of-memory message and its traceback give."""

import pytest

from launcher.diagnosis import device_memory
from launcher.diagnosis.advice import advice
from launcher.diagnosis.lines import Printed
from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.tracebacks import Frame

NEW = (
    "Tried to allocate {}. GPU 0 has a total capacity of 40.00 GiB of which {} is free. {} Of the allocated "
    "memory {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated."
)
OLD = "Tried to allocate 2.00 GiB (GPU 0; 32.00 GiB total capacity; {} already allocated; 8.75 MiB free; {})"
OWN = "Including non-PyTorch memory, this process has {} memory in use."


def refined(text, *functions):
    answer = Diagnosis("cuda_oom", text, advice=advice("cuda_oom"))
    frames = [Frame("train.py", 1, name, Printed("", 0, "", None)) for name in functions]
    device_memory.refine(answer, text, frames)
    return answer


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("Tried to allocate 2.00 GiB", ""),
        (NEW.format("9.00 GiB", "4.00 GiB", "", "35.00 GiB", "60.00 MiB"), "unfragmented"),
        (NEW.format("2.00 GiB", "1.00 GiB", "", "37.00 GiB", "1.50 GiB"), ""),
        (
            NEW.format("80.00 MiB", "0 bytes", OWN.format("22.00 GiB"), "21.00 GiB", "29.00 MiB"),
            "unfragmented memory_taken",
        ),
        # The other ranks' contexts; then a container, in which the process does not know itself.
        (NEW.format("96.00 MiB", "39.00 MiB", OWN.format("38.80 GiB"), "38.00 GiB", "70.00 MiB"), ""),
        (
            NEW.format(
                "1.00 GiB", "9.00 MiB", "Process 7 has 39.90 GiB memory in use.", "37.00 GiB", "2.00 GiB"
            ),
            "",
        ),
        (NEW.format("1.00 GiB", "20.00 GiB", "4.00 GiB allowed;", "3.90 GiB", "9.00 MiB"), "unfragmented"),
        (OLD.format("27.00 GiB", "31.00 GiB reserved in total by PyTorch"), ""),
        (OLD.format("883.36 MiB", "906.00 MiB reserved in total by PyTorch"), "unfragmented memory_taken"),
        (OLD.format("30.00 GiB", "1.00 GiB cached"), "unfragmented"),
    ],
)
def test_the_figures(text, facts):
    answer = refined(text)
    assert set(answer.facts) - {"memory_own"} == set(facts.split())
    assert ("expandable_segments" in answer.advice) == ("unfragmented" not in facts)
    assert ("nvidia-smi" in answer.advice) == ("memory_taken" in facts)


@pytest.mark.parametrize(
    ("functions", "is_evaluation"),
    [
        ("train _maybe_log_save_evaluate evaluation_loop forward", True),
        ("fit validation_step forward", True),
        ("train_and_evaluate forward", False),
        ("test_model train_one_epoch forward", False),
        ("main retrieval interval_loss", False),
    ],
)
def test_an_evaluation_is_told_apart(functions, is_evaluation):
    answer = refined("CUDA out of memory.", *functions.split())
    signs = "in_evaluation" in answer.facts, "In evaluation" in answer.summary, "no_grad" in answer.advice
    assert signs == (is_evaluation,) * 3 and ("Halve the batch" in answer.advice) != is_evaluation


@pytest.mark.parametrize(
    ("function", "seen", "like"), [("test", "in_training", "main"), ("main", "in_evaluation", "test")]
)
def test_what_the_probe_saw_overrules_a_name(function, seen, like):
    answer, expected = refined("CUDA out of memory.", function), refined("CUDA out of memory.", like)
    answer.facts.append(seen)
    device_memory.heed_probe(answer)
    assert (answer.summary, answer.advice) == (expected.summary, expected.advice)
