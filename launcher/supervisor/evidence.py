"""Turns what the nodes saw of an attempt into the `Evidence` that its verdict rests on. Pure."""

import math
import os
from collections.abc import Iterable
from signal import Signals

from launcher.diagnosis.live import combine
from launcher.diagnosis.result import Diagnosis
from launcher.policy.verdict import Diverged, Earlier, Evidence, Signalled
from launcher.run import hydra_job
from launcher.run.plan import Plan
from launcher.run.replay import Attempt, Run
from launcher.shared.events import (
    Abilities,
    Doubt,
    Event,
    ExceptionCaught,
    ExceptionRaised,
    LaterScript,
    LoneSave,
    ModelBegan,
    ModelDiverged,
    ModelRecovered,
    NonFinite,
    RankExited,
    RankStarted,
    SignalHandled,
    StageBegan,
    Trains,
    of_type,
)
from launcher.supervisor import cross_rank, separate_trainings
from launcher.supervisor.node.interface import Outcome

LAST_LOSSES = 10


def gather(plan: Plan, run: Run, outcomes: list[Outcome], losses: list[tuple[int, float]]) -> Evidence:
    events = sorted((event for outcome in outcomes for event in outcome.events), key=lambda e: e.time)
    found = [outcome.diagnosis for outcome in outcomes if outcome.diagnosis]
    logs = combine(found) if found else Diagnosis("none")
    exited_0 = all(outcome.exit_code == 0 for outcome in outcomes)
    exits, last = of_type(events, RankExited), [loss for _, loss in losses[-LAST_LOSSES:]]
    nonfinite, is_hydra_job = of_type(events, NonFinite), hydra_job.is_job(plan.command)
    return Evidence(
        exited_0=exited_0,
        logs=logs,
        crashed_at_shutdown=not exited_0 and _crashed_at_shutdown(logs, events),
        swallowed=exited_0 and _swallowed(events),
        vanished=exited_0 and _vanished(events),
        signalled=_signalled(events),
        caught=_caught(logs, events) if exited_0 else None,
        passed_over=_passed_over(events),
        skipped_job=is_hydra_job and exited_0 and _skipped_job(plan, run),
        reuses_folder=is_hydra_job and _has_stepped(run.attempts) and not _has_stepped(run.experiment),
        trained=bool(of_type(events, Trains)),
        watched=_watched(events),
        origin=max((event.step for event in of_type(events, StageBegan)[-1:]), default=0),
        step=max((outcome.step for outcome in outcomes if outcome.step is not None), default=None),
        position=next(((event.step, event.total) for event in exits[-1:] if event.total), None),
        ends_on_trial=any(event.trial for event in exits[-1:]),
        nonfinite_rank=nonfinite[0].rank if nonfinite else None,
        nonfinite_losses=len(last) == LAST_LOSSES and not any(map(math.isfinite, last)),
        models=len({(event.process, event.number) for event in of_type(events, ModelBegan)}),
        diverged=_diverged(events),
        differing_ranks=cross_rank.differing_ranks(events),
        world=cross_rank.world(plan, events),
        shared_file=cross_rank.shared_file(events),
        trained_apart=separate_trainings.refusal(plan, separate_trainings.trainers(events)),
        earlier=_earlier(run),
        remarks=[event.text for event in of_type(events, Doubt)],
    )


def _skipped_job(plan: Plan, run: Run) -> bool:
    attempt = plan.folder.attempt(run.last.number if run.last else 0)
    return attempt.path.is_dir() and attempt.job_began.name not in os.listdir(attempt.path)


def _has_stepped(attempts: list[Attempt]) -> bool:
    return any(attempt.finished and attempt.finished.step for attempt in attempts)


def _processes(events: Iterable[Event]) -> set[tuple[int, int]]:
    return {event.process for event in events}


def _workers(events: list[Event]) -> set[tuple[int, int]]:
    return _processes(event for event in of_type(events, RankStarted) if event.worker)


def _is_fatal(event: Event) -> bool:
    return isinstance(event, ExceptionRaised) and event.fatal


def _is_ending(event: Event) -> bool:
    return isinstance(event, RankExited) or _is_fatal(event)


def _watched(events: list[Event]) -> bool:
    """Whether some process could read its weights at its first step, and had not lost them by its end."""
    able = (event for event in of_type(events, Abilities) if "nan_watch" in event.available)
    blind = (event for event in of_type(events, RankExited) if event.finite is None)
    return bool(_processes(able) - _processes(blind))


def _signalled(events: list[Event]) -> Signalled | None:
    for event in events:
        if _is_fatal(event):  # from here on, the signals are torchrun's to the other ranks
            return None
        if isinstance(event, SignalHandled) and event.number in (Signals.SIGTERM, Signals.SIGINT):
            return Signalled(Signals(event.number), event.rank)
    return None


def _vanished(events: list[Event]) -> bool:
    """Whether the latest ranks all died without recording an end.

    Daemon workers do not count, as Python kills them at exit. One worker that ended is enough, as a script
    may stop the others itself.
    """
    starts, ended = of_type(events, RankStarted), _processes(filter(_is_ending, events))
    latest = list({event.rank: event for event in starts}.values())
    if any(event.worker for event in latest):
        latest = [event for event in starts if event.worker]
    return bool(latest) and ended.isdisjoint(_processes(latest)) and not any(e.daemon for e in latest)


def _swallowed(events: list[Event]) -> bool:
    """Whether the last process to end had failed, although the command exited 0.

    That is harmless for one worker of several, and for a check that a shell script runs ahead of the job.
    """
    endings = [event for event in events if _is_ending(event) or isinstance(event, LaterScript)]
    last = next(filter(_is_ending, reversed(endings)), None)
    if last is None or isinstance(last, RankExited):
        return False
    if last.process in (workers := _workers(events)):
        return workers <= _processes(filter(_is_fatal, endings))
    return last is endings[-1] or last.process in _processes(of_type(events, Trains))


def _passed_over(events: list[Event]) -> str | None:
    """The error of a training that failed while the script or the shell went on to the next one.

    A pool's workers do not count, as they run trials. Nor does a shell's own retry loop, which is known by
    saving the same files again.
    """
    trainers, saves = _processes(of_type(events, Trains)) - _workers(events), of_type(events, LoneSave)
    for event in of_type(events, ExceptionRaised):
        if event.fatal and event.process in trainers:
            before = {save.path for save in saves if save.time < event.time}
            if before.isdisjoint(save.path for save in saves if save.time > event.time):
                first_line = event.message.strip().partition("\n")[0][:200]
                return f"{event.type}: {first_line}"
    return None


def _caught(logs: Diagnosis, events: list[Event]) -> str | None:
    """The error that the script caught before it ended. If no process was a rank, only the log can tell."""
    starts = of_type(events, RankStarted)
    for event in of_type(events, ExceptionCaught)[-1:]:
        if not any(later.time > event.time for later in starts):
            return event.error
    return logs.summary if logs.cls != "none" and not starts else None


def _crashed_at_shutdown(logs: Diagnosis, events: list[Event]) -> bool:
    """gloo and NCCL can abort while the interpreter shuts down, when every rank's work is done."""
    starts = of_type(events, RankStarted)
    started, ended = _processes(starts), _processes(of_type(events, RankExited))
    world = max((event.world or 1 for event in starts), default=1)
    complete = len(started) >= world and started <= ended and not any(map(_is_fatal, events))
    return complete and logs.cls == "native_crash" and logs.rank is not None


def _diverged(events: list[Event]) -> list[Diverged]:
    """The models that diverged and did not recover. Each rank reports its own."""
    latest = {(e.process, e.number): e for e in events if isinstance(e, ModelDiverged | ModelRecovered)}
    return [Diverged(e.step, e.trial, e.range_test, e.saved) for e in of_type(latest.values(), ModelDiverged)]


def _earlier(run: Run) -> Earlier | None:
    """The failure of the last attempt that took a step."""
    for attempt in reversed(run.experiment):
        if attempt.finished and attempt.finished.step:
            failure = attempt.diagnosis
            return Earlier(attempt.number, failure.cls, attempt.finished.step) if failure else None
    return None
