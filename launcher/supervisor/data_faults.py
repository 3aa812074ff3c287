"""Reads from an attempt's events which batches and samples were bad, and what was left out for that. Pure."""

import math
from dataclasses import replace
from statistics import median

from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis
from launcher.policy.verdict import Evidence
from launcher.run.records import Finished
from launcher.shared.events import (
    Event,
    ExceptionRaised,
    JoinedGroup,
    NanClue,
    NonFinite,
    SampleSkipped,
    SampleUnreadable,
    UpdateDropped,
    of_type,
)
from launcher.shared.omissions import DroppedUpdate, Sample

RECENT = 100  # steps that show what a normal loss is
HIGH = 10.0  # times the usual size: a loss that is this far from its median is a blow-up


def record_omissions(finished: Finished, events: list[Event]) -> None:
    drops = of_type(events, UpdateDropped)
    finished.dropped = list(dict.fromkeys(DroppedUpdate(each.stage, each.step) for each in drops))
    skips = sorted(of_type(events, SampleSkipped), key=lambda event: event.time)
    finished.skipped = list(dict.fromkeys(Sample(**each.sample) for each in skips))


def uneven_drops(events: list[Event]) -> list[str]:
    """A doubt if ranks that train together, and have all ended, did not drop the same updates."""
    joined = {event.rank for event in of_type(events, JoinedGroup) if event.world > 1}
    ranks: dict[tuple[int, int], set[int]] = {}
    for event in of_type(events, UpdateDropped):
        if event.rank in joined and not event.by_scaler:
            ranks.setdefault((event.stage, event.step), set()).add(event.rank)
    uneven = [step for (_, step), some in ranks.items() if some != joined]
    return [f"Only some of the ranks dropped the update of step {step:,}." for step in uneven[:1]]


def is_bad_batch(
    diagnosis: Diagnosis,
    seen: Evidence,
    events: list[Event],
    losses: list[tuple[int, float]],
    is_sudden: bool,
) -> bool:
    """Whether the model went from sound to non-finite in one update, which dropping it would have cured."""
    every, stops = of_type(events, NanClue), of_type(events, NonFinite)
    clues = [clue for clue in every if clue.stage == every[-1].stage]
    if any(clue.source == "model" for clue in clues) or any(stop.since is not None for stop in stops):
        return False
    if stops or "nan_loss" in diagnosis.related:
        is_curable = bool(clues)
    else:  # the script has ended over a loss, and would again if that was the bad batch's own
        is_curable = any(clue.source == "gradient" and diagnosis.rank in (None, clue.rank) for clue in clues)
    finite = [loss for _, loss in losses if math.isfinite(loss)][-RECENT:]
    if len(finite) < 2:
        return is_curable and bool(finite or (seen.origin and losses))
    usual = median(finite[:-1])
    size = max(abs(usual), median(abs(loss - usual) for loss in finite[:-1]))
    # A GAN's loss, or a curriculum's, may lie far above its best by design.
    is_level = (
        len(finite) == RECENT and not seen.collapse and median(finite[-5:]) <= max(finite[: RECENT // 2])
    )
    return is_curable and (is_sudden or is_level) and finite[-1] - usual <= HIGH * size


def with_sample(diagnosis: Diagnosis, finished: Finished, events: list[Event]) -> Diagnosis:
    """The diagnosis with the sample whose error it is about, if there is one."""
    event = _fatal_sample(diagnosis, events)
    if event is None:
        return diagnosis
    sample = Sample(**event.sample)
    diagnosis = replace(diagnosis, sample=sample, path=diagnosis.path or sample.file)
    # A file that `torch.load` cannot read looks like a checkpoint, and the remedy words a refusal itself.
    if diagnosis.cls != "data_error" and (diagnosis.cls == "checkpoint_corrupt" or event.is_final):
        diagnosis = replace(diagnosis, cls="data_error", advice=advice("data_error"))
    if diagnosis.cls != "data_error" or not event.is_damaged:
        return diagnosis
    if event.is_final:
        finished.unavailable["restart"] = "it would meet the same sample"
    if event.obstacle:
        return replace(diagnosis, advice=f"Repair or remove the sample. It is not skipped: {event.obstacle}.")
    return replace(diagnosis, facts=[*diagnosis.facts, "bad_sample"], advice="Repair or remove the sample.")


def _fatal_sample(diagnosis: Diagnosis, events: list[Event]) -> SampleUnreadable | None:
    """The last unreadable sample whose error went on to leave the script of the rank at fault."""
    errors = [each for each in of_type(events, ExceptionRaised) if diagnosis.rank in (None, each.rank)]
    last = {error.process: error for error in errors}
    for event in reversed(of_type(events, SampleUnreadable)):
        kind, _, message = event.sample["error"].partition(": ")
        error = last.get(event.process)
        if error and error.time >= event.time and kind in error.traceback and message in error.traceback:
            return event
    return None
