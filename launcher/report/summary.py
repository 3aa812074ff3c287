"""A run as plain data: a line of `launch status --json`, and the body of a hook's event."""

import math
from dataclasses import asdict
from typing import Any

from launcher.policy import remedies
from launcher.report import wording
from launcher.run import left_out
from launcher.run.replay import Attempt
from launcher.run.status_check import Status


def step_and_loss(status: Status) -> tuple[int | None, float | None]:
    """The latest known step and loss. A non-finite loss is returned as None."""
    step, loss = wording.last_step(status.run), wording.last_loss(status.run)
    if status.progress and not status.run.attempts[-1].finished and status.progress.step:
        step, loss = status.progress.step, status.progress.loss
    return step, loss if loss is not None and math.isfinite(loss) else None


def checkpoint_time(status: Status) -> float | None:
    if not status.run.attempts:
        return None
    attempt = status.run.attempts[-1]
    if not attempt.finished and status.progress and status.progress.checkpoint_time:
        return status.progress.checkpoint_time
    checkpoint = attempt.finished.checkpoint if attempt.finished else attempt.began.checkpoint
    return (checkpoint.time or None) if checkpoint else None


def _landing(attempt: Attempt) -> dict[str, Any] | None:
    landed = next(reversed(attempt.landed.values()), None)
    if landed is None:
        return None
    return {"step": landed.step, "exact": not landed.difference, "difference": landed.difference}


def _attempt(attempt: Attempt, status: Status) -> dict[str, Any]:
    finished, diagnosis = attempt.finished, attempt.diagnosis
    under_way = status.progress if attempt is status.run.last else None
    latest = finished or under_way
    return {
        "number": attempt.number,
        "class": diagnosis.cls if diagnosis else None,
        "rank": diagnosis.rank if diagnosis else None,
        "host": diagnosis.host if diagnosis else None,
        "step": latest.step if latest else None,
        "remedies": remedies.spell(attempt.remedies),
        "from_step": attempt.from_step,
        "autosave": _landing(attempt),
        "start": finished.start if finished else None,
        "error": diagnosis.summary if diagnosis else None,
        "action": attempt.decision.action if attempt.decision else None,
        "positions": diagnosis.positions if diagnosis else [],
        "sample": asdict(diagnosis.sample) if diagnosis and diagnosis.sample else None,
    }


def summary(status: Status) -> dict[str, Any]:
    run = status.run
    step, loss = step_and_loss(status)
    return {
        "run_dir": str(status.folder.path),
        "name": run.opened.name if run.opened else None,
        "state": status.state,
        "reason": (run.ended.reason if run.ended else status.why) or None,
        "job_id": run.job_id,
        "swept": run.opened.swept if run.opened else {},
        "step": step,
        "loss": loss,
        "checkpoint_time": checkpoint_time(status),
        "numerics_changed": run.numerics_changed,
        "unverified": wording.unverified(run),
        "warnings": run.doubts,
        "remedies": remedies.spell(run.in_force),
        "changed": [text for texts in wording.differences(run) for text in texts],
        "dropped_updates": list(map(asdict, left_out.dropped_updates(run))),
        "skipped_samples": list(map(asdict, left_out.skipped_samples(run))),
        "attempts": [_attempt(attempt, status) for attempt in run.attempts],
    }
