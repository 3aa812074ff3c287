"""The terminal messages for a run: one for each ledger record, the status line and the closing summary."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.diagnosis.result import Diagnosis
from launcher.policy import remedies
from launcher.report import wording
from launcher.report.final_advice import parting_advice
from launcher.report.timeline import is_inherited
from launcher.run.records import (
    AnyRecord,
    Began,
    Collapsed,
    Decided,
    FastForwarding,
    Finished,
    Landed,
    Noted,
    Progress,
    Requeued,
    Resumed,
)
from launcher.run.replay import Attempt, Run
from launcher.run.states import RESUMABLE, State
from launcher.shared.paths import RunFolder
from launcher.util.units import format_duration

STATE_COLOURS: dict[State, str] = {
    "succeeded": "green",
    "failed": "red",
    "lost": "red",
    "cancelled": "yellow",
    "running": "cyan",
}
LISTED_FAILURES = 5


class Remark(NamedTuple):
    """One message for the terminal."""

    text: str
    colour: str | None = None


def short(path: Path | str) -> str:
    """The path relative to the working folder if it lies under it, and otherwise unchanged."""
    try:
        return str(Path(path).relative_to(os.getcwd()))
    except (ValueError, OSError):
        return str(path)


def narrate(record: AnyRecord, run: Run) -> Iterator[Remark]:
    """The messages for a new record. `run` already includes it."""
    match record:
        case Began():
            yield from _beginning(record, run)
        case Resumed() if record.number > 1 and record.stage not in run.attempts[-1].fast_forwards:
            yield Remark(_origin(record, run))
        case FastForwarding(origin=origin, target=target):
            stage = f" stage {record.stage}" if run.has_stages else ""
            yield Remark(f"Fast-forwarding{stage} from step {origin:,} to the autosave of step {target:,}.")
        case Landed():
            yield Remark(f"Attempt {record.number} goes on from {wording.landing(record, run)}.")
        case Finished(diagnosis=Diagnosis() as diagnosis) if wording.is_interruption(diagnosis):
            where = wording.at_step(run.attempts[-1])
            yield Remark(f"Attempt {record.number} was interrupted{where}: {_why(diagnosis)}", "yellow")
        case Finished(diagnosis=Diagnosis() as diagnosis) if diagnosis.cls != "cancelled":
            location = _location(run, run.attempts[-1])
            yield Remark(f"Attempt {record.number} failed{location}: {wording.cause(diagnosis)}", "red")
            places = diagnosis.positions or [diagnosis.where or ""]
            sample = diagnosis.sample and f"Cannot read {wording.unreadable(diagnosis.sample)}."
            yield from (Remark(f"  {line}") for line in (diagnosis.summary, sample, *places) if line)
        case Decided(decision=decision):
            yield from (Remark(f"  Skipped: {skipped}") for skipped in decision.skipped)
            if decision.action != "stop":
                yield Remark(wording.response(decision, is_inherited(run, run.attempts[-1])), "yellow")
        case Collapsed(text=str(text)):
            yield Remark(f"Warning: {text} {wording.AFTER_COLLAPSE}", "yellow")
        case Collapsed():
            yield Remark("The loss has come down again.")
        case Requeued(excluded=excluded):
            yield Remark(
                f"The job is back in the queue{', without ' if excluded else ''}{', '.join(excluded)}."
            )
        case Noted(text=text, warning=warning):
            yield Remark(f"Warning: {text}", "yellow") if warning else Remark(text)


def _location(run: Run, attempt: Attempt) -> str:
    """Where the attempt failed. The host is named only if the run has several."""
    return wording.location(attempt, with_host=bool(run.started and run.started.hosts[1:]))


def _why(interruption: Diagnosis) -> str:
    """The scheduler's own reason, as the class does not tell a requeue from a preemption."""
    return interruption.summary.replace("The job ", "the job ", 1) or wording.cause(interruption)


def _beginning(began: Began, run: Run) -> Iterator[Remark]:
    if len(run.attempts) > 1 or began.remedies:
        in_force = f" Remedies: {', '.join(remedies.spell(began.remedies))}." if began.remedies else ""
        yield Remark(f"Starting attempt {began.number}.{in_force}")
    if began.moved:
        more = f" and {len(began.moved) - 3} more" if began.moved[3:] else ""
        yield Remark(f"  Moved aside and kept: {', '.join(map(short, began.moved[:3]))}{more}")
    if (guess := began.guess) and not guess.is_method:  # a method gets it only if the script passes none
        is_known = any(
            each.began.guess == guess and each.finished and each.finished.guess == "confirmed"
            for each in run.experiment
        )
        lead = "Resuming with" if is_known else "Guessing that the script resumes with"
        yield Remark(f"  {lead} `{guess}`.")
    for earlier, later in wording.code_changes(run):
        if later == began.number:
            yield Remark(f"Warning: {wording.CODE_CHANGED.format(earlier, later)}", "yellow")


def _origin(resumed: Resumed, run: Run) -> str:
    origin = "the beginning"
    if resumed.how == "unplaced":
        origin = "a checkpoint that the launcher did not see being saved, and counts its steps from there"
    elif resumed.how == "weights_only":
        origin = f"the beginning of its schedule, with the weights of {short(resumed.path or 'a checkpoint')}"
    elif resumed.step:
        origin = f"step {resumed.step:,}" + (f" ({short(resumed.path)})" if resumed.path else "")
    elif resumed.path:
        origin = f"{short(resumed.path)}, as the run did"
    stage = f" stage {resumed.stage}" if run.has_stages else ""
    return f"Attempt {resumed.number} starts{stage} from {origin}."


def progress_parts(progress: Progress) -> list[str]:
    """Step, loss, speed and the time left, as far as they are known."""
    if progress.landing:
        return [f"fast-forwarding: step {progress.step or 0:,} of {progress.landing:,}"]
    parts = []
    if progress.step:
        parts.append(f"step {progress.step:,}" + (f"/{progress.total:,}" if progress.total else ""))
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.4g}")
    if speed := progress.speed:
        parts.append(f"{speed:,.1f} steps/s" if speed >= 1 else f"{1 / speed:,.1f} s/step")
        if progress.step and progress.total and progress.total > progress.step:
            parts.append(f"ETA {format_duration((progress.total - progress.step) / speed)}")
    return parts


def live_line(progress: Progress, in_force: remedies.Remedies) -> str:
    parts = [f"attempt {progress.attempt}", *progress_parts(progress), ", ".join(remedies.spell(in_force))]
    return " | ".join(filter(None, parts))


def history_lines(run: Run, state: State) -> list[tuple[str, str]]:
    """What failed, what was changed and what to do now, as labelled lines."""
    lines = [("Warning", text) for text in wording.warnings(run)]
    setbacks = wording.setbacks(run)
    if earlier := Counter(diagnosis.cls for _, diagnosis in setbacks[:-LISTED_FAILURES]):
        lines.append(("Earlier", ", ".join(f"{cls} ×{count}" for cls, count in earlier.items())))
    for attempt, diagnosis in setbacks[-LISTED_FAILURES:]:
        if wording.is_interruption(diagnosis):
            lines.append(("Paused", f"attempt {attempt.number}{wording.at_step(attempt)}: {_why(diagnosis)}"))
            continue
        location = _location(run, attempt)
        cause = diagnosis.summary if attempt.is_refused or attempt.guessed_wrong else wording.cause(diagnosis)
        lines.append(("Failed", f"attempt {attempt.number}{location}: {cause}"))
    lines += [("Resumed", text) for text in wording.landings(run)[-LISTED_FAILURES:]]
    if state == "failed" and run.last and (last := run.last.diagnosis):
        lines += [
            ("Error", "" if wording.is_interruption(last) else last.summary),
            ("Sample", wording.unreadable(last.sample) if last.sample else ""),
            ("Where", "\n".join(last.positions) or last.where or ""),
            ("Advice", parting_advice(run)),
        ]
    numerical, others = wording.differences(run)
    lines += [("Changed", f"{text}. This changes the numerics.") for text in numerical]
    lines += [("Changed", f"{text}. The numerics are the same.") for text in others]
    if setbacks and state == "succeeded" and not (numerical or others or run.doubts):
        lines.append(("Changed", "nothing: no remedy is behind the result."))
    lines += [("Warning", wording.CODE_CHANGED.format(*pair)) for pair in wording.code_changes(run)[-1:]]
    return [(label, text) for label, text in lines if text]


def next_steps(folder: RunFolder, run: Run, state: State) -> list[tuple[str, str]]:
    """Labelled lines that say where the results are, and which commands the user can run next."""
    lines, name = [], shlex.quote(short(folder.path))
    finished = run.last.finished if run.last else None
    if finished and finished.checkpoint:
        lines.append(("Checkpoint", f"{short(finished.checkpoint.path)} (step {finished.checkpoint.step:,})"))
    if finished and finished.autosave and state != "succeeded":
        lines.append(("Autosave", f"step {finished.autosave:,}"))
    if run.ended and os.path.exists(folder.report):
        lines.append(("Report", short(folder.report)))
    if run.attempts:
        lines.append(("Logs", f"launch logs {name}"))
    if state in RESUMABLE:
        lines.append(("Continue", f"launch resume {name}"))
    if state != "running" and run.last and finished and finished.collapse_onset is not None:
        step = finished.collapse_onset if finished.checkpoint else 0
        scale = float(run.last.began.remedies_in(finished.stage).get("lr_scale", 1)) / 2
        lines.append(("Go back", f"launch resume {name} --step {step} 'apply=[lr_scale:{scale:g}]'"))
    elif state == "succeeded" and wording.setbacks(run) and (command := wording.next_command(run)):
        lines.append(("Next time", command))
    return lines


def labelled(lines: list[tuple[str, str]]) -> list[str]:
    return [f"  {label + ':':<12}{text}".replace("\n", "\n" + " " * 14) for label, text in lines]


def outcome_line(run: Run, state: State) -> str:
    reason = wording.sentence(run.ended.reason) if run.ended and state != "succeeded" else ""
    return f"{wording.headline(run, state)} {reason}".strip()


def colour(run: Run, state: State) -> str | None:
    """The colour of a run's state. A success with doubts is yellow, not green."""
    return "yellow" if wording.is_doubted(run, state) else STATE_COLOURS.get(state)


def closing(folder: RunFolder, run: Run) -> Iterator[Remark]:
    yield Remark(outcome_line(run, run.state), colour(run, run.state))
    yield from map(Remark, labelled(history_lines(run, run.state) + next_steps(folder, run, run.state)))
