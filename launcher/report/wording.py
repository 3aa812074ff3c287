"""The sentences that the terminal, the page and the notifications share."""

import re
import shlex
from itertools import pairwise

from launcher.diagnosis.classes import CLASSES, SCHEDULER_CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.policy import remedies
from launcher.policy.actions import Action
from launcher.policy.rules import Decision
from launcher.policy.verdict import UNVERIFIED
from launcher.report.timeline import Change, changes
from launcher.run import hydra_job, left_out
from launcher.run.records import Landed, Opened
from launcher.run.replay import Attempt, Run
from launcher.run.states import State
from launcher.shared.omissions import Sample
from launcher.util.units import counted, format_duration

OUTCOMES: dict[State, str] = {
    "pending": "Waiting to start",
    "running": "Running",
    "succeeded": "Finished",
    "failed": "Gave up",
    "cancelled": "Stopped",
    "lost": "Lost",
}
ACTIONS: dict[Action, str] = {
    "restart": "Restarting",
    "rollback": "Rolling back",
    "previous_checkpoint": "Trying another checkpoint",
    "wait_for_space": "Waiting for disk space",
    "requeue": "Going back to the queue",
    "exclude_node": "Leaving out a node",
    "stop": "Stopping",
}
DOUBTED = " with doubts"
AFTER_COLLAPSE = "The run goes on. After `launch stop`, `launch resume --step` can take it back."
CODE_CHANGED = "The code was modified between attempts {} and {}. snapshot=true prevents that."
LISTED = 10  # dropped updates, or skipped samples, in one sentence
_DOUBLE_QUOTED = re.compile(r"""(?=.*')[^"$`\\!]*""")


def sentence(text: str) -> str:
    """Capitalises a plain word only, and not a name such as `nan_loss` or `limits.attempts`."""
    if text.partition(" ")[0].isalpha():
        text = text[0].upper() + text[1:]
    return text if not text or text.endswith((".", "!", "?")) else f"{text}."


def last_step(run: Run) -> int | None:
    steps = (attempt.finished.step for attempt in reversed(run.attempts) if attempt.finished)
    return next(filter(None, steps), None)


def last_loss(run: Run) -> float | None:
    losses = (attempt.finished.loss for attempt in reversed(run.attempts) if attempt.finished)
    return next((loss for loss in losses if loss is not None), None)


def _of_stage(attempt: Attempt) -> str:
    stage = attempt.finished.stage if attempt.finished else None
    return f" of stage {stage}" if stage and stage > 1 else ""


def is_doubted(run: Run, state: State) -> bool:
    return state in ("succeeded", "running") and bool(run.doubts)


def outcome(run: Run, state: State) -> str:
    return OUTCOMES[state] + DOUBTED * is_doubted(run, state)


def headline(run: Run, state: State) -> str:
    """A sentence such as `Finished at step 600, after 2 attempts.`"""
    if not run.ended or not run.attempts:
        return f"{outcome(run, state)}."
    where = f" at step {step:,}{_of_stage(run.attempts[-1])}," if (step := last_step(run)) else ""
    return f"{outcome(run, state)}{where} after {counted(len(run.attempts), 'attempt')}."


def setbacks(run: Run) -> list[tuple[Attempt, Diagnosis]]:
    """The attempts that failed or were interrupted, with their diagnoses, but not the cancelled ones."""
    diagnosed = [(attempt, attempt.diagnosis) for attempt in run.attempts if attempt.diagnosis]
    return [(attempt, diagnosis) for attempt, diagnosis in diagnosed if diagnosis.cls != "cancelled"]


def is_interruption(diagnosis: Diagnosis) -> bool:
    """Whether the scheduler ended the attempt: a preemption, a requeue or a time limit is nobody's fault."""
    return diagnosis.cls in SCHEDULER_CLASSES


def failures(run: Run) -> list[tuple[Attempt, Diagnosis]]:
    return [(attempt, diagnosis) for attempt, diagnosis in setbacks(run) if not is_interruption(diagnosis)]


def ending(diagnosis: Diagnosis) -> str:
    """The verb for an attempt's end, as in `Attempt 2 was interrupted`."""
    return "was interrupted" if is_interruption(diagnosis) else "failed"


def landing(landed: Landed, run: Run) -> str:
    how = f"not exactly: {landed.difference}" if landed.difference else "exactly"
    stage = f" of stage {landed.stage}" if run.has_stages else ""
    return f"the autosave of step {landed.step:,}{stage}, {how}"


def landings(run: Run) -> list[str]:
    """Each resume from an autosave, and whether it was exact."""
    every = (landed for attempt in run.experiment for landed in attempt.landed.values())
    return [f"attempt {landed.number} from {landing(landed, run)}" for landed in every]


def cause(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.cls} ({CLASSES[diagnosis.cls]})" if diagnosis.cls in CLASSES else diagnosis.cls


def at_step(attempt: Attempt) -> str:
    step = attempt.finished.step if attempt.finished else None
    return f" at step {step:,}{_of_stage(attempt)}" if step else ""


def location(attempt: Attempt, with_host: bool = True) -> str:
    """` at step 84 on rank 1 of node7`, or as much of that as is known."""
    diagnosis, parts = attempt.diagnosis, []
    if diagnosis and diagnosis.rank is not None:
        parts.append(f"rank {diagnosis.rank}")
    if diagnosis and diagnosis.host and with_host:
        parts.append(diagnosis.host)
    return at_step(attempt) + (f" on {' of '.join(parts)}" if parts else "")


def response(decision: Decision, inherited: bool) -> str:
    """A sentence such as `Rolling back, with learning rate ×0.5.`

    `inherited` says that a later supervisor decided, so any delay or time in the queue is over already.
    """
    text = f"Leaving out {decision.exclude}" if decision.exclude else ACTIONS[decision.action]
    if inherited and decision.action == "requeue":
        text = "Going on, now that the job is back from the queue"
    if decision.delay and not inherited:
        text += f" in {format_duration(decision.delay)}"
    if decision.remedies and decision.action != "stop":
        text += f", with {' and '.join(remedies.describe(decision.remedies))}"
    return f"{text}."


def _change(change: Change, asked: remedies.Remedies) -> str:
    [text] = remedies.describe({change.name: change.value})
    if change.stage:
        text += f" in stage {change.stage} only"
    if change.end is not None:
        text += f", from step {change.start:,} to step {change.end:,}"
    else:
        text += f", from step {change.start:,} on" if change.start else ", from the start"
    if asked.get(change.name) == change.value:
        text += ", as asked for with apply="
    return text if change.confirmed else f"{text} (not confirmed to have taken effect)"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - LISTED:,} more" if items[LISTED:] else ""
    return ", ".join(items[:LISTED]) + more


def dropped_steps(run: Run) -> list[str]:
    updates = left_out.dropped_updates(run)
    return [f"{each.step:,}" + f" of stage {each.stage}" * run.has_stages for each in updates]


def unreadable(sample: Sample) -> str:
    """As in `sample 7 of Images (data/7.png), index 3 for the loader`."""
    is_wrapped = sample.loader_index not in (None, sample.index)
    return f"{sample}" + f", index {sample.loader_index} for the loader" * is_wrapped


def _omissions(run: Run) -> list[str]:
    texts = []
    if steps := dropped_steps(run):
        texts.append(
            f"no update at step{'s' * bool(steps[1:])} {_listed(steps)}: the gradients were not finite"
        )
    if samples := left_out.skipped_samples(run):
        texts.append(
            f"{counted(len(samples), 'unreadable sample')} skipped: {_listed(list(map(str, samples)))}"
        )
    return texts


def differences(run: Run) -> tuple[list[str], list[str]]:
    """The remedies that the result was trained with, in words: the numerical ones, and the others."""
    asked: remedies.Remedies = {}
    for record in run.records:
        if isinstance(record, Opened):
            asked |= record.remedies
    described = [(remedies.lookup(change.name).numerics, _change(change, asked)) for change in changes(run)]
    numerical = [text for numerics, text in described if numerics] + _omissions(run)
    return numerical, [text for numerics, text in described if not numerics]


def unverified(run: Run) -> bool:
    finished = run.last.finished if run.last else None
    return run.state == "succeeded" and not (finished and finished.watched)


def warnings(run: Run) -> list[str]:
    """The run's doubts, and a note if it is unverified. That is a doubt only if it was seen to train."""
    return list(dict.fromkeys([*run.doubts, *[UNVERIFIED] * unverified(run)]))


def code_changes(run: Run) -> list[tuple[int, int]]:
    """Pairs of attempts between which the user's code was modified."""
    known = [attempt.began for attempt in run.attempts if attempt.began.code]
    return [
        (earlier.number, later.number) for earlier, later in pairwise(known) if earlier.code != later.code
    ]


def next_command(run: Run) -> str | None:
    """A command that starts a new run with this one's final remedies, or None if there are none."""
    common = run.last.began.remedies_in(0) if run.last and run.has_stages else run.remedies
    tried = {name for attempt in run.experiment for name in attempt.remedies}
    spare = tried - {name for attempt in run.experiment for name in attempt.acting}
    known = {name for name, remedy in remedies.CATALOGUE.items() if not remedy.once} - spare
    lasting = {name: value for name, value in common.items() if name in run.in_force and name in known}
    if not run.opened or not lasting:
        return None
    words = run.opened.arguments
    split = words.index("--") if "--" in words else len(words)
    keys = [word for word in words[:split] if word.lstrip("+").partition("=")[0] not in ("apply", "run_dir")]
    return command_line([f"apply=[{','.join(remedies.spell(lasting))}]", *keys, *words[split:]])


def command_line(arguments: list[str]) -> str:
    """Quote a `launch` command for a shell.

    Hydra's values often hold single quotes, which `shlex` would spell `'"'"'`, so those get double quotes.
    """
    words = hydra_job.as_typed(arguments) or ["launch", *arguments]
    return " ".join(f'"{word}"' if _DOUBLE_QUOTED.fullmatch(word) else shlex.quote(word) for word in words)
