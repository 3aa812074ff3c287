"""The verdict on an attempt: finished, finished with doubts, or failed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from signal import Signals
from typing import NamedTuple

from launcher.diagnosis.advice import advice
from launcher.diagnosis.classes import DIVERGENCES, FailureClass
from launcher.diagnosis.result import Diagnosis
from launcher.policy import remedies
from launcher.policy.collapse import Collapse
from launcher.policy.remedies import Remedies

FAR_SHORT = 0.75  # ending before this share of the total steps is a doubt
# The classes that the logs suggest when a rank has exited because it was asked to.
AFTER_A_SIGNAL: tuple[FailureClass, ...] = ("none", "unknown", "network")
UNVERIFIED = (
    "This run is unverified. The probe could not watch the weights, so the exit status is the only sign of "
    "success."
)
SHARED_ADVICE = (
    "Each process trains on its own. Join them with init_process_group and DistributedDataParallel, start "
    "only one, or give each its own output file."
)
SKIPPED_ADVICE = (
    "The script may skip an experiment whose output exists. Make it resume, or clear that output."
)
SKIPPED_JOB = "The script ended without calling the job's `@hydra.main` function."
SKIPPED_JOB_ADVICE = "Each job runs the script again. Move the check that skipped the call into the function."


class Signalled(NamedTuple):
    """A rank that received a signal to stop."""

    signal: Signals
    rank: int


class Diverged(NamedTuple):
    """A model that ended with non-finite weights, while the script carried on."""

    step: int
    is_trial: bool  # a trial of a hyperparameter search, or a learning-rate range test
    is_range_test: bool
    is_saved: bool


class SharedFile(NamedTuple):
    """A checkpoint that several processes write, each training on its own."""

    path: str
    weights_differ: bool


class Earlier(NamedTuple):
    """The failure of the last attempt that took a step."""

    number: int
    cls: FailureClass
    step: int


@dataclass
class Evidence:
    """All that the supervisor observed about an attempt, as the input to `judge`."""

    exited_0: bool = True
    stopped_for: Diagnosis | None = None  # the supervisor's reason, where it ended the attempt
    logs: Diagnosis = field(default_factory=lambda: Diagnosis("none"))  # with the ranks' exceptions
    crashed_at_shutdown: bool = False  # after every rank's script had ended
    swallowed: bool = False  # the trainer failed, and what had started it exited 0
    vanished: bool = False  # the trainer disappeared, with neither an exit nor an exception
    signalled: Signalled | None = None  # a rank handled a request to stop, before anything had failed
    caught: str | None = None  # an exception that the script printed or exited on, with no step after it
    passed_over: str | None = None  # a training process's error, after which no other continued its work
    skipped_job: bool = False  # the script of a Hydra job ended without calling the job's function
    reuses_folder: bool = False  # an earlier Hydra job has trained in this one's folder, and this one has not
    trained: bool = False  # there was a backward pass
    watched: bool = False  # the probe could read the weights
    origin: int = 0  # the step that it started from
    step: int | None = None  # None: it took none
    position: tuple[int, int] | None = None  # its last step and the total, where the trainer tells that
    nonfinite_rank: int | None = None
    nonfinite_losses: bool = False  # its last losses were all non-finite
    models: int = 0
    diverged: list[Diverged] = field(default_factory=list)
    ends_on_trial: bool = False  # the last model was a trial, so its loss curve is not the result's
    collapse: Collapse | None = None
    rolls_back_collapse: bool = False
    differing_ranks: tuple[int, int] | None = None
    world: tuple[int, int] | None = None  # how many ranks worked together, and how many should have
    shared_file: SharedFile | None = None
    trained_apart: Diagnosis | None = None  # each node ran a training of its own
    earlier: Earlier | None = None
    idle: Remedies = field(default_factory=dict)  # remedies that were never seen to take effect
    remarks: list[str] = field(default_factory=list)  # doubts that the probe has worded itself


class Verdict(NamedTuple):
    """The attempt's failure, if it failed, and the reasons to doubt its result."""

    failure: Diagnosis | None
    doubts: list[str]


def judge(seen: Evidence) -> Verdict:
    failure = seen.stopped_for or seen.trained_apart or _open_failure(seen) or _hidden_failure(seen)
    if failure is None:
        return Verdict(None, list(dict.fromkeys(_doubts(seen))))
    # Unless a rollback follows, the collapsed checkpoints remain, so the collapse is still a doubt.
    is_standing = seen.collapse and failure.cls not in DIVERGENCES
    return Verdict(failure, [collapse_text(seen.collapse)] if seen.collapse and is_standing else [])


def _open_failure(seen: Evidence) -> Diagnosis | None:
    """The failure that a non-zero exit status shows."""
    if seen.exited_0 or seen.crashed_at_shutdown:
        return None
    if seen.signalled and seen.signalled.signal == Signals.SIGTERM and seen.logs.cls in AFTER_A_SIGNAL:
        return _failure("killed", "A rank ended on a SIGTERM from outside the run.", seen.signalled.rank)
    return _failure("unknown", "It ended without saying why.") if seen.logs.cls == "none" else seen.logs


def _hidden_failure(seen: Evidence) -> Diagnosis | None:
    """A failure despite exit status 0: a wrapper may swallow an error, or a trainer exit 0 on a signal."""
    logged = None if seen.logs.cls == "none" else seen.logs
    if seen.logs.cls == "nan_loss" and (seen.nonfinite_rank is not None or not seen.watched):
        return logged
    if seen.nonfinite_rank is not None:
        return _failure("nan_loss", "The script ended with weights that are not finite.", seen.nonfinite_rank)
    if 0 < seen.models <= sum(not each.is_range_test for each in seen.diverged):
        return _failure("nan_loss", "No model that the script trained has ended finite.")
    if seen.signalled and seen.exited_0:
        cls: FailureClass = "killed" if seen.signalled.signal == Signals.SIGTERM else "cancelled"
        summary = f"The trainer exited 0 on {seen.signalled.signal.name}, which is no finish."
        return _failure(cls, summary, seen.signalled.rank)
    if seen.vanished:
        return logged or _failure("killed", "The trainer vanished, and the script around it exited 0.")
    if seen.swallowed and logged:
        return logged
    if seen.skipped_job:
        return logged or Diagnosis("user_error", SKIPPED_JOB, advice=SKIPPED_JOB_ADVICE)
    if seen.shared_file and seen.shared_file.weights_differ:
        return overwriting(seen.shared_file)
    if seen.earlier and _did_nothing(seen) and seen.earlier.cls in DIVERGENCES:
        return Diagnosis("user_error", _nothing_text(seen.earlier), advice=SKIPPED_ADVICE)
    return collapsed(seen.collapse) if seen.collapse and seen.rolls_back_collapse else None


def _doubts(seen: Evidence) -> Iterator[str]:
    step, total = seen.position or (0, 0)
    if seen.collapse:
        yield collapse_text(seen.collapse)
    if seen.nonfinite_losses and not (seen.diverged or seen.ends_on_trial):
        yield "The last losses are not finite."
    for model in seen.diverged:
        if model.is_saved or not model.is_trial:
            saved = ", and was saved like that" if model.is_saved else ""
            yield f"A model that the script trained was not finite at its step {model.step:,}{saved}."
    if seen.differing_ranks:
        yield "The weights of ranks {} and {} differ: they may not share their gradients.".format(
            *seen.differing_ranks
        )
    if seen.world and seen.world[0] != seen.world[1]:
        yield "The script's world size was {}, but nodes × ranks is {}.".format(*seen.world)
    if seen.shared_file:
        yield f"Several processes train on their own, and all write {seen.shared_file.path}."
    if seen.caught and not 0 < total <= step:
        yield f"The script caught an error, and exited 0 with no step after it: {seen.caught}"
    if seen.passed_over:
        yield f"A process failed in its training, and the script around it went on: {seen.passed_over}"
    if step < FAR_SHORT * total:
        yield f"The script ended at step {step:,} of {total:,}."
    if seen.earlier and _did_nothing(seen):
        yield _nothing_text(seen.earlier)
    if seen.reuses_folder and seen.step is None:
        yield "The script took no step, and its folder held an earlier job, whose result this may be."
    for remedy in remedies.describe(seen.idle):
        yield f"A remedy did not take effect: {remedy}."
    if seen.trained and not seen.watched:
        yield UNVERIFIED
    yield from seen.remarks


def _did_nothing(seen: Evidence) -> bool:
    """Whether it took no step, although it started from before the step of the earlier failure.

    A script that resumed at that very step may simply have had no training left to do.
    """
    return bool(seen.earlier and seen.step is None and seen.origin < seen.earlier.step)


def _nothing_text(earlier: Earlier) -> str:
    return (
        f"The script took no step after attempt {earlier.number} had ended at step {earlier.step:,} "
        f"({earlier.cls})."
    )


def collapse_text(collapse: Collapse) -> str:
    return (
        f"The loss rose from {collapse.before:.3g} to {collapse.after:.3g} after step {collapse.onset:,}, "
        "and stayed up."
    )


def collapsed(collapse: Collapse) -> Diagnosis:
    return _failure("collapse", collapse_text(collapse))


def overwriting(file: SharedFile) -> Diagnosis:
    summary = f"Several processes with different weights all write {file.path}."
    return Diagnosis("user_error", summary, advice=SHARED_ADVICE)


def _failure(cls: FailureClass, summary: str, rank: int | None = None) -> Diagnosis:
    return Diagnosis(cls, summary, rank=rank, advice=advice(cls))
