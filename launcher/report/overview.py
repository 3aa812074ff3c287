"""Summarises many runs as rows and totals, for `launch status` and for a sweep's report."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from launcher.diagnosis.classes import FailureClass
from launcher.diagnosis.result import Diagnosis
from launcher.policy import remedies
from launcher.report import wording
from launcher.report.summary import checkpoint_time, step_and_loss
from launcher.run.states import State
from launcher.run.status_check import Status

BY_URGENCY: tuple[State, ...] = ("lost", "failed", "running", "cancelled", "pending", "succeeded")


@dataclass
class Row:
    """One run's line in a table of runs."""

    name: str
    state: State
    label: str  # the state, and whether there are doubts
    job_id: str
    swept: dict[str, str]
    attempts: int
    step: str
    loss: str
    checkpoint_time: float | None
    numerics: str
    note: str


@dataclass
class Cause:
    """One class of failure, and the runs that gave up on it."""

    example: Diagnosis
    ended: list[str] = field(default_factory=list)


def _note(status: Status) -> str:
    run = status.run
    last = run.last.diagnosis if run.last else None
    if status.state == "failed" and run.ended:
        return f"{last.cls}: {last.summary}".removesuffix(": ") if last else run.ended.reason
    met = ", ".join(dict.fromkeys(diagnosis.cls for _, diagnosis in wording.setbacks(run)))
    notes = (
        status.why,
        *run.doubts[:1],
        "unverified" if wording.unverified(run) else "",
        met and f"after {met}",
    )
    return "; ".join(filter(None, notes))


def row(status: Status, root: Path) -> Row:
    run = status.run
    step, loss = step_and_loss(status)
    total = status.progress.total if status.state == "running" and status.progress else None
    latest = remedies.numerical(run.last.acting) if run.last else {}
    return Row(
        name=os.path.relpath(status.folder.path, root),
        state=status.state,
        label=status.state + wording.DOUBTED * wording.is_doubted(run, status.state),
        job_id=run.job_id or "",
        swept=run.opened.swept if run.opened else {},
        attempts=len(run.attempts),
        step=(f"{step:,}" + (f"/{total:,}" if total else "")) if step else "",
        loss="" if loss is None else f"{loss:.4g}",
        checkpoint_time=checkpoint_time(status),
        numerics=",".join(remedies.spell(latest)) or ("changed earlier" if run.numerics_changed else ""),
        note=_note(status),
    )


def states(statuses: list[Status]) -> str:
    """The runs counted by state, as in `2 failed, 10 succeeded`."""
    counts = Counter(status.state for status in statuses)
    return ", ".join(f"{counts[state]:,} {state}" for state in BY_URGENCY if counts[state])


def tally(statuses: list[Status]) -> str:
    """`states` and what qualifies them, as in `10 succeeded; numerics changed in 3`."""
    changed = sum(status.run.numerics_changed for status in statuses)
    doubted = sum(bool(status.run.doubts) for status in statuses)
    extras = {"doubts about": doubted, "numerics changed in": changed}
    return "; ".join([states(statuses), *(f"{what} {count:,}" for what, count in extras.items() if count)])


def causes(statuses: list[Status], root: Path) -> list[Cause]:
    """The classes that runs gave up on, the commonest first."""
    found: dict[FailureClass, Cause] = {}
    for status in statuses:
        if fatal := status.run.last.diagnosis if status.state == "failed" and status.run.last else None:
            found.setdefault(fatal.cls, Cause(fatal)).ended.append(os.path.relpath(status.folder.path, root))
    return sorted(found.values(), key=lambda cause: -len(cause.ended))
