"""Tells the ways to run out of device memory apart, by the allocator's figures and by where it happened.

Each remedy has a sentence of its own in the advice, so that one which has been tried can be left out.
"""

import re
from typing import NamedTuple

from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.tracebacks import Frame
from launcher.shared.evaluation import names_evaluation

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"(\d{{1,12}}(?:\.\d{{1,6}})?) ({'|'.join(_UNITS)})"
_CONTEXT = 2 * 2**30  # what a process may hold besides the allocator's, where the message does not say
_TAKEN_SHARE = 0.1  # less than this is the driver's, or the contexts of the job's other ranks
_REFUSED = " would change the experiment"  # the probe has stopped a rank, over a remedy that it doubts

IN_EVALUATION = "In evaluation: "
AFTER_A_LOAD = (
    "These steps fitted before the run resumed, so the loaded checkpoint may still be on the GPU: load it "
    "with map_location='cpu', and delete it afterwards."
)
_TAKEN = "Other processes hold much of this GPU's memory: see nvidia-smi, and end them or use another GPU."
_FRAGMENTED = (
    "If much memory is reserved but unallocated, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)
_CHECK_OTHERS = "Check that no other process holds the GPU."
_TRAINING = (
    "Recompute activations in the backward pass, with activation checkpointing.",
    "Halve the batch per GPU and double the accumulation.",
)
_EVALUATION = (
    "The memory ran out in an evaluation, so the training batch is not the cause.",
    "Evaluate under torch.no_grad().",
    "Move the outputs that you collect to the CPU, or they pile up on the device (eval_accumulation_steps in "
    "transformers).",
    "Lower the evaluation's batch size.",
)


class Figures(NamedTuple):
    """What the allocator's message says, in bytes."""

    request: float
    spare: float  # reserved by PyTorch but unallocated
    free: float  # what the process could still get from the device
    others: float | None  # held by other processes; None if the message does not show it
    total: float

    @property
    def is_unfragmented(self) -> bool:
        """Expandable segments can join the spare memory with the free, and no more."""
        return self.spare + self.free < self.request

    @property
    def is_taken(self) -> bool:
        return self.others is not None and self.others >= max(
            self.request - self.free, _TAKEN_SHARE * self.total
        )


def read_figures(text: str) -> Figures | None:
    """Reads the wording of torch 2.1 and later, and the earlier ones in brackets."""

    def size(*patterns: str) -> float | None:
        matches = (re.search(pattern.format(_SIZE), text) for pattern in patterns)
        return next((float(match[1]) * _UNITS[match[2]] for match in matches if match), None)

    request = size("Tried to allocate {}")
    allocated = size("{} is allocated by PyTorch", "{} already allocated")
    spare = size("{} is reserved by PyTorch but unallocated", "{} cached")
    if allocated is not None and (reserved := size("{} reserved in total")) is not None:
        spare = reserved - allocated
    if request is None or spare is None:
        return None
    total, free = size("total capaci?ty of {}", "{} total capacity"), size("{} (?:is )?free")
    if total is None or free is None or allocated is None:
        return Figures(request, spare, free or 0, None, 0)
    allowed = size("{} allowed")
    if allowed is not None and allowed - allocated - spare < request:  # the script's own cap is in the way
        return Figures(request, spare, max(0, min(free, allowed - allocated - spare)), 0, total)
    # In a container the list of processes has this one among the others, so it is of no use.
    own = size("this process has {}") or allocated + spare + _CONTEXT
    return Figures(request, spare, free, total - free - own, total)


def refine(answer: Diagnosis, text: str, frames: list[Frame]) -> None:
    """Add the facts and the advice to a `cuda_oom`, from its message and its traceback."""
    figures = read_figures(text)
    holding = {
        # The probe's refusal is no failed allocation, so no setting of the allocator bears on it.
        "unfragmented": _REFUSED in text or (figures and figures.is_unfragmented),
        "memory_taken": figures and figures.is_taken,
        "memory_own": figures and figures.others is not None and not figures.is_taken,
        "in_evaluation": names_evaluation(frame.name for frame in frames),
    }
    answer.facts += [fact for fact, holds in holding.items() if holds]
    if answer.advice == advice("cuda_oom"):  # a user's signature may have its own
        answer.advice = _advice(answer.facts)
    _mark(answer)


def heed_probe(answer: Diagnosis) -> None:
    """Let what the probe saw of the model overrule the names in the traceback, once its facts are added."""
    is_ours = any(sentence in answer.advice for sentence in (_TRAINING[0], _EVALUATION[0]))
    if "in_training" in answer.facts:
        answer.facts = [fact for fact in answer.facts if fact != "in_evaluation"]
    if is_ours:
        answer.advice = _advice(answer.facts)
    _mark(answer)


def _mark(answer: Diagnosis) -> None:
    place = IN_EVALUATION if "in_evaluation" in answer.facts else ""
    answer.summary = place + answer.summary.removeprefix(IN_EVALUATION)


def _advice(facts: list[str]) -> str:
    sentences = [_TAKEN] if "memory_taken" in facts else []
    sentences += _EVALUATION if "in_evaluation" in facts else _TRAINING
    sentences += [] if "unfragmented" in facts else [_FRAGMENTED]
    sentences += [] if {"memory_taken", "memory_own"} & set(facts) else [_CHECK_OTHERS]
    return " ".join(sentences)
