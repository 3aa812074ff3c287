"""From what the nodes saw to the record of how an attempt ended. Pure."""

import dataclasses
import math
import signal

from launcher.diagnosis.live import advice, combine
from launcher.diagnosis.model import Diagnosis
from launcher.ledger.records import Began, Finished
from launcher.plan import Plan
from launcher.policy.onset import find_onset
from launcher.remedies import CATALOGUE
from launcher.supervisor.messages import Event, Outcome


def conclude(
    plan: Plan,
    began: Began,
    outcomes: list[Outcome],
    reason: Diagnosis | None,
    losses: list[tuple[int, float]],
) -> Finished:
    """`reason` is the supervisor's own, where it ended the attempt."""
    events = [event for outcome in outcomes for event in outcome.events]
    finished = Finished(
        number=began.number,
        step=max((outcome.step for outcome in outcomes if outcome.step is not None), default=None),
        loss=next((loss for _, loss in reversed(losses) if math.isfinite(loss)), None),
        first_step_time=max((outcome.first_step_time or 0.0 for outcome in outcomes), default=0.0) or None,
        applied=[name for name in began.remedies if _took_effect(plan, name, events)],
        unavailable=_unavailable(plan, events),
        watched=any("nan_watch" in event["available"] for event in _of(events, "abilities")),
        why_cold=next((outcome.why_cold for outcome in outcomes if outcome.why_cold), None),
    )
    finished.start = "cold" if finished.why_cold else "warm"
    diagnosis = reason or _diagnose(outcomes, events, finished.watched)
    if diagnosis is None:
        return finished

    facts = {*diagnosis.facts, *(event["name"] for event in _of(events, "fact"))}
    if "fp32" in plan.recipe.remedies:  # it would have no such switch otherwise
        facts.add("half_precision")
    if "nan_loss" in (diagnosis.cls, *diagnosis.related) and (onset := find_onset(losses)):
        finished.onset = onset.step
        facts |= {"sudden"} if onset.sudden else set()
    # A loss scaler that skips every update keeps the weights finite, and the checkpoints worthless.
    if stalls := [event["since"] for event in _of(events, "nonfinite") if event.get("since") is not None]:
        finished.onset = min(stalls) if finished.onset is None else min(finished.onset, *stalls)
        facts.add("sudden")
    own_advice = plan.recipe.advice.get(diagnosis.cls, diagnosis.advice)
    finished.diagnosis = dataclasses.replace(diagnosis, facts=sorted(facts), advice=own_advice)
    return finished


def _of(events: list[Event], kind: str) -> list[Event]:
    return [event for event in events if event.get("kind") == kind]


def _diagnose(outcomes: list[Outcome], events: list[Event], watched: bool) -> Diagnosis | None:
    found = [outcome.diagnosis for outcome in outcomes if outcome.diagnosis]
    diagnosis = combine(found) if found else Diagnosis("none")
    clean = all(outcome.exit_code == 0 for outcome in outcomes)
    if not clean and not _crashed_after_the_end(diagnosis, events):
        unknown = Diagnosis("unknown", "It ended without saying why.", advice=advice("unknown"))
        return unknown if diagnosis.cls == "none" else diagnosis

    # An exit status of 0 proves little: a wrapper can swallow a failure, and a trainer a signal.
    for event in events:
        if event["kind"] == "nonfinite" or (event["kind"] == "exit" and event.get("finite") is False):
            summary = "The script ended with weights that are not finite."
            nan = Diagnosis("nan_loss", summary, rank=event["rank"], advice=advice("nan_loss"))
            return diagnosis if diagnosis.cls == "nan_loss" else nan
        if event["kind"] == "signal" and event["number"] in (signal.SIGTERM, signal.SIGINT) and clean:
            summary = f"The trainer exited 0 on {signal.Signals(event['number']).name}, which is no finish."
            return Diagnosis("cancelled", summary, rank=event["rank"], advice=advice("cancelled"))
    if diagnosis.cls == "nan_loss" and not watched:
        return diagnosis
    if clean and _vanished(events):
        summary = "The trainer vanished, and the script around it exited 0."
        return Diagnosis("killed", summary, advice=advice("killed")) if diagnosis.cls == "none" else diagnosis
    swallowed = clean and diagnosis.cls != "none" and _last_word(events) == "exception"
    return diagnosis if swallowed else None


def _vanished(events: list[Event]) -> bool:
    """None of the latest ranks reached an end. Some may not: a healthy script can terminate its workers."""
    latest = {event["rank"]: event["pid"] for event in _of(events, "start")}
    ended = {
        (event["rank"], event["pid"]) for event in events if event["kind"] == "exit" or event.get("fatal")
    }
    return bool(latest) and ended.isdisjoint(latest.items())


def _last_word(events: list[Event]) -> str | None:
    endings = [event for event in events if event["kind"] == "exit" or event.get("fatal")]
    return max(endings, key=lambda event: event["time"])["kind"] if endings else None


def _crashed_after_the_end(diagnosis: Diagnosis, events: list[Event]) -> bool:
    """gloo and NCCL can abort while the interpreter shuts down, when every rank's work is done."""
    started, ended = ({(e["rank"], e["pid"]) for e in _of(events, kind)} for kind in ("start", "exit"))
    world = max((event.get("world") or 1 for event in _of(events, "start")), default=1)
    complete = len(started) >= world and started <= ended and not any(e.get("fatal") for e in events)
    return complete and diagnosis.cls == "native_crash" and diagnosis.rank is not None


def _took_effect(plan: Plan, name: str, events: list[Event]) -> bool:
    if CATALOGUE[name].by != "probe" or name in plan.recipe.remedies:
        return True  # on the command line, or in the environment
    return any(event["remedy"] == name for event in _of(events, "applied"))


def _unavailable(plan: Plan, events: list[Event]) -> dict[str, str]:
    reasons = {name: "no recipe says how" for name, remedy in CATALOGUE.items() if remedy.by == "nobody"}
    if plan.nodes * plan.nproc == 1:
        reasons["ddp"] = "there is one rank"
    if not events:
        silent = "the probe did not reach the trainer"
        reasons |= {name: silent for name, remedy in CATALOGUE.items() if remedy.by == "probe"}
    for event in _of(events, "abilities"):
        reasons |= event["unavailable"]
    reasons |= {event["remedy"]: event["reason"] for event in _of(events, "unavailable")}
    return {name: reason for name, reason in reasons.items() if name not in plan.recipe.remedies}
