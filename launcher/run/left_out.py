"""Works out from a ledger which dropped updates and skipped samples lie behind the result as it stands."""

import math
from collections.abc import Iterator

from launcher.run.records import Finished
from launcher.run.replay import Run
from launcher.shared.omissions import DroppedUpdate, Sample


def _with_limits(run: Run) -> Iterator[tuple[Finished, dict[int, float]]]:
    """Each finished attempt, the last first, with the step of each stage from which a later one went on."""
    limits: dict[int, float] = {}
    for attempt in reversed(run.attempts):
        finished, starts = attempt.finished, attempt.starts
        if finished:
            yield finished, limits
            if finished.stage and finished.origin is not None:
                starts = {finished.stage: finished.origin} | starts
        if not (finished and finished.diagnosis and finished.step is None):  # or it has abandoned nothing
            limits = limits | {stage: min(step, limits.get(stage, step)) for stage, step in starts.items()}


def dropped_updates(run: Run) -> list[DroppedUpdate]:
    kept = {
        update
        for finished, limits in _with_limits(run)
        for update in finished.dropped
        if update.step <= limits.get(update.stage, math.inf)
    }
    return sorted(kept, key=lambda update: (update.stage, update.step))


def skipped_samples(run: Run) -> list[Sample]:
    """Each sample once, with the first step at which it was skipped."""
    kept = [
        sample
        for finished, limits in _with_limits(run)
        for sample in finished.skipped
        if sample.step <= limits.get(sample.stage, math.inf)
    ]
    return list(dict.fromkeys(sorted(kept, key=lambda sample: (sample.stage, sample.step))))


def counted(run: Run) -> tuple[list[DroppedUpdate], list[Sample]]:
    """What counts against the next attempt's caps. The user may have mended the data before a new launch."""
    own = [each.finished for each in run.attempts if each.finished and each.launch == run.launch]
    dropped = {update for finished in own for update in finished.dropped}
    skipped = dict.fromkeys(sample for finished in own for sample in finished.skipped)
    return [update for update in dropped_updates(run) if update in dropped], list(skipped)
