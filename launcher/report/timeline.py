"""Works out from a ledger which steps were kept, which remedies they had, and where the time went."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from launcher.policy.remedies import ON_DEMAND, Remedies, Value
from launcher.run.records import Began, Decided, Ended, Finished, Opened, Started
from launcher.run.replay import Attempt, Run
from launcher.run.status_check import Status


@dataclass
class Stretch:
    """The steps that one attempt trained."""

    attempt: Attempt
    start: int
    end: int
    kept: int  # the steps after this one were abandoned, because a later attempt started from before them


@dataclass
class Change:
    """A remedy that some of the surviving steps were trained with."""

    name: str
    value: Value
    start: int
    end: int | None  # None: to the end
    confirmed: bool
    stage: int | None = None  # the only stage that it applies to, in a run that has several


def stretches(run: Run, latest_step: int | None = None) -> list[Stretch]:
    """One `Stretch` for each attempt. `latest_step` is the current step of an unfinished attempt."""
    found = []
    branch_points: dict[int, float] = defaultdict(lambda: math.inf)  # by stage
    for attempt in reversed(run.attempts):
        finished, checkpoint = attempt.finished, attempt.began.checkpoint
        start = checkpoint.step if checkpoint and not (finished and finished.resumed is False) else 0
        if finished and finished.origin is not None:
            start = finished.origin
        elif attempt.starts:
            start = attempt.from_step or 0
        stage = (finished and finished.stage) or max(attempt.resumed, default=1)
        branch_point = branch_points[stage]
        end = max(start, (finished.step if finished else latest_step) or 0)
        found.append(Stretch(attempt, start, end, int(max(start, min(end, branch_point)))))
        if end > start or not attempt.diagnosis:  # one that failed before its first step abandons nothing
            branch_points[stage] = min(branch_point, start)
            for each, step in attempt.starts.items():
                branch_points[each] = min(branch_points[each], step)
    return found[::-1]


def is_inherited(run: Run, attempt: Attempt) -> bool:
    """Whether the response to this attempt was decided by a later supervisor, as after a requeue."""
    later = run.records[run.records.index(attempt.began) :]
    return isinstance(next((each for each in later if isinstance(each, Started | Decided)), None), Started)


def _in_effect(attempt: Attempt, common_only: bool) -> Remedies:
    in_force, finished = (
        attempt.began.remedies_in(0) if common_only else attempt.began.remedies,
        attempt.finished,
    )
    absent = set(ON_DEMAND)
    if finished:
        # What these two have left out is told step by step, and sample by sample.
        itemised = {"drop_bad_updates": finished.dropped, "skip_bad_samples": finished.skipped}
        absent -= {name for name in finished.applied if not itemised.get(name)}
        absent |= {*finished.unavailable, *finished.idle}
    return {name: value for name, value in in_force.items() if name not in absent}


def changes(run: Run) -> list[Change]:
    every = stretches(run)
    found: list[Change] = []
    for stretch in [stretch for stretch in every[:-1] if stretch.kept > stretch.start] + every[-1:]:
        remedies, finished = _in_effect(stretch.attempt, run.has_stages), stretch.attempt.finished
        for change in found:
            if change.end is None and remedies.get(change.name) != change.value:
                change.end = stretch.start
        continuing = {change.name: change for change in found if change.end is None}
        for name, value in remedies.items():
            if name not in continuing:
                continuing[name] = Change(name, value, stretch.start, None, confirmed=False)
                found.append(continuing[name])
            continuing[name].confirmed |= finished is None or name in finished.applied
    return found + (_staged_changes(run) if run.has_stages else [])


def _staged_changes(run: Run) -> list[Change]:
    found: dict[tuple[int, str], Change] = {}
    for attempt in run.experiment:
        for stage, own in attempt.began.staged.items():
            step = attempt.starts.get(stage, 0)
            for name, value in own.items():
                change = found.get((stage, name))
                if name not in attempt.remedies:
                    continue
                if change is None or change.value != value:
                    change = found[stage, name] = Change(name, value, step, None, False, stage)
                change.confirmed |= attempt.finished is None or name in attempt.finished.applied
    return list(found.values())


def last_step_times(status: Status) -> dict[int, float]:
    """When each attempt took its last step: the time of its loss file, which is flushed as it trains."""
    times = {}
    for attempt in status.run.attempts:
        with suppress(OSError):
            times[attempt.number] = status.folder.attempt(attempt.number).curve.stat().st_mtime
    return times


def time_spent(run: Run, last_steps: Mapping[int, float], latest_step: int | None = None) -> dict[str, float]:
    """Seconds by purpose. `last_steps` holds the time of each attempt's last step, where that is known.

    The hours between a run's end and its next launch count for nothing.
    """
    spent = dict.fromkeys(("training", "lost work", "start-up and restarts", "queue"), 0.0)
    by_number = {stretch.attempt.number: stretch for stretch in stretches(run, latest_step)}

    def count_attempt(began: Began, until: float | None) -> float:
        stretch = by_number[began.number]
        finished, failed = stretch.attempt.finished, stretch.attempt.diagnosis is not None
        until = max(began.time, until or last_steps.get(began.number, began.time))
        first = finished.first_step_time if finished else None
        first = min(until, max(began.time, first or (until if failed else began.time)))
        last = max(first, min(until, last_steps.get(began.number, until))) if failed else until
        steps = stretch.end - stretch.start
        useful = (last - first) * ((stretch.kept - stretch.start) / steps if steps else not failed)
        spent["start-up and restarts"] += first - began.time
        spent["training"] += useful
        spent["lost work"] += until - first - useful
        return until

    since: float | None = None  # the start of the time that is not counted yet
    under_way: Began | None = None
    for record in run.records:
        if under_way and isinstance(record, Finished | Opened | Started | Ended):
            # Anything but `Finished` means that the supervisor vanished, at a time that nobody wrote down.
            since = count_attempt(under_way, record.time if isinstance(record, Finished) else None)
            under_way = None
        if since is not None and isinstance(record, Started | Began):
            purpose = "queue" if isinstance(record, Started) else "start-up and restarts"
            spent[purpose] += max(0.0, record.time - since)
        if isinstance(record, Opened | Started):
            since = record.time
        elif isinstance(record, Began):
            under_way = record
    if under_way:
        count_attempt(under_way, None)
    return spent
