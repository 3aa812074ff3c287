"""Builds the ledger's record of how an attempt ended, from the evidence and the verdict on it. Pure."""

import dataclasses
import math
import re

from launcher.checkpoints.ownership import REFUSAL
from launcher.command.rewordings import with_srun
from launcher.diagnosis.classes import DIVERGENCES
from launcher.diagnosis.device_memory import AFTER_A_LOAD
from launcher.diagnosis.result import Diagnosis
from launcher.policy.collapse import BLOCK
from launcher.policy.onset import find_onset
from launcher.policy.remedies import CATALOGUE
from launcher.policy.verdict import Evidence, judge
from launcher.run.plan import Plan
from launcher.run.records import Began, Finished
from launcher.run.replay import Run
from launcher.shared.events import (
    Abilities,
    Event,
    ExceptionRaised,
    Fact,
    NonFinite,
    RemedyApplied,
    RemedyUnavailable,
    of_type,
)
from launcher.supervisor import cross_rank, data_faults
from launcher.supervisor.node.interface import Outcome

MISSES_A_TASK = re.compile(r"KeyError: 'SLURM_(PROCID|LOCALID|NTASKS|NPROCS|NTASKS_PER_NODE)'")


def conclude(
    plan: Plan, run: Run, seen: Evidence, outcomes: list[Outcome], losses: list[tuple[int, float]]
) -> Finished:
    """The `Finished` record of the run's last attempt."""
    began, events = run.attempts[-1].began, [event for outcome in outcomes for event in outcome.events]
    finished = bare_record(began, outcomes)
    finished.loss = next((loss for _, loss in reversed(losses) if math.isfinite(loss)), None)
    finished.watched = seen.watched
    finished.collapse_onset = seen.collapse.onset if seen.collapse else None
    finished.unavailable = _unavailable(plan, events)
    finished.applied = [name for name in began.remedies if _took_effect(plan, name, events)]
    if seen.step is not None or (seen.exited_0 and not seen.origin):  # or no remedy could have shown yet
        due = (name for name in began.remedies if not CATALOGUE[name].on_demand)
        finished.idle = [name for name in due if not _is_confirmed(run, finished, name)]
    data_faults.record_omissions(finished, events)
    idle = {name: began.remedies[name] for name in finished.idle}
    if seen.world and (plan.has_tasks or plan.counts_gpus):
        finished.ranks = seen.world[0]
    remarks = [*_changed_ranks(run, finished), *seen.remarks, *data_faults.uneven_drops(events)]
    diagnosis, finished.doubts = judge(dataclasses.replace(seen, idle=idle, remarks=remarks))
    if diagnosis is None:
        return finished

    if seen.nonfinite_rank is not None and diagnosis.cls == "nan_loss":
        diagnosis = _at_source(diagnosis, outcomes, cross_rank.source_of_nan(events))
    diagnosis = data_faults.with_sample(diagnosis, finished, events)
    facts = {*diagnosis.facts, *(event.name for event in of_type(events, Fact))}
    if "fp32" in plan.recipe.remedies:  # a trainer with an fp32 switch trains in half precision
        facts.add("half_precision")
    if _date_divergence(finished, diagnosis, seen, events, losses):
        facts.add("sudden")
    if data_faults.is_bad_batch(diagnosis, seen, events, losses, "sudden" in facts):
        facts.add("bad_batch")
        if losses and math.isfinite(losses[-1][1]):
            facts.add("loss_recovered")
    if diagnosis.cls == "cuda_oom" and _fitted_before_the_resume(run, seen):
        diagnosis = dataclasses.replace(diagnosis, advice=f"{AFTER_A_LOAD} {diagnosis.advice}")
    errors = (each.traceback for each in of_type(events, ExceptionRaised) if each.fatal)
    if diagnosis.cls == "user_error" and any(REFUSAL in text for text in (diagnosis.summary, *errors)):
        facts.add("load_refused")
    own_advice = plan.recipe.advice.get(diagnosis.cls, diagnosis.advice)
    if plan.runs_once_per_node and MISSES_A_TASK.search(diagnosis.summary):
        own_advice = f"The script expects to be a task of srun. In a SLURM job, write `{with_srun(plan)}`."
    finished.diagnosis = dataclasses.replace(diagnosis, facts=sorted(facts), advice=own_advice)
    return finished


def bare_record(began: Began, outcomes: list[Outcome]) -> Finished:
    """The part of the record that needs no judgement."""
    why_cold = next((outcome.why_cold for outcome in outcomes if outcome.why_cold), None)
    return Finished(
        number=began.number,
        step=max((outcome.step for outcome in outcomes if outcome.step is not None), default=None),
        first_step_time=max((outcome.first_step_time or 0.0 for outcome in outcomes), default=0.0) or None,
        start="cold" if why_cold else "warm",
        why_cold=why_cold,
    )


def _at_source(diagnosis: Diagnosis, outcomes: list[Outcome], rank: int | None) -> Diagnosis:
    """The diagnosis with that rank and its host, in place of whichever rank was the quickest to stop."""
    hosts = (each.host for each in outcomes if any(event.rank == rank for event in each.events))
    return diagnosis if rank is None else dataclasses.replace(diagnosis, rank=rank, host=next(hosts) or None)


def _changed_ranks(run: Run, finished: Finished) -> list[str]:
    """A doubt if an earlier attempt had other ranks, as another job's GPUs or tasks can bring about."""
    earlier = (each.finished.ranks for each in run.experiment if each.finished and each.finished.step)
    before = next((ranks for ranks in earlier if ranks and ranks != finished.ranks), None)
    if not (before and finished.ranks):
        return []
    return [f"The number of ranks changed from {before} to {finished.ranks}, and maybe the batch with it."]


def _fitted_before_the_resume(run: Run, seen: Evidence) -> bool:
    """Whether it failed right after a checkpoint, though an attempt that loaded none had got past it."""
    checkpoint = run.attempts[-1].began.checkpoint
    if not checkpoint or (seen.step or 0) > checkpoint.step + 1:
        return False
    fresh = (each.finished for each in run.experiment if not each.began.checkpoint)
    return any(each and (each.step or 0) > checkpoint.step + 1 for each in fresh)


def _date_divergence(
    finished: Finished,
    diagnosis: Diagnosis,
    seen: Evidence,
    events: list[Event],
    losses: list[tuple[int, float]],
) -> bool:
    """Set the step at which the divergence began. Returns whether it was sudden."""
    classes, onsets, is_sudden = {diagnosis.cls, *diagnosis.related}, [], False
    if "nan_loss" in classes and (onset := find_onset(losses)):
        onsets, is_sudden = [onset.step], onset.sudden
    # A loss scaler that skips every update keeps the weights finite, and the checkpoints worthless.
    if stalls := [event.since for event in of_type(events, NonFinite) if event.since is not None]:
        onsets, is_sudden = [*onsets, *stalls], True
    # A climb to NaN looks like a collapse too, and is dated more finely than in blocks of steps.
    is_earlier = seen.collapse and seen.collapse.onset < min(onsets, default=math.inf) - 3 * BLOCK
    if seen.collapse and is_earlier and not classes.isdisjoint(DIVERGENCES):
        onsets.append(seen.collapse.onset)
    finished.onset = min(onsets, default=None)
    return is_sudden


def _took_effect(plan: Plan, name: str, events: list[Event]) -> bool:
    if CATALOGUE[name].by != "probe" or name in plan.recipe.remedies:
        return True  # on the command line, or in the environment
    applied = {event.remedy for event in of_type(events, RemedyApplied)}
    return name in applied - {event.remedy for event in of_type(events, RemedyUnavailable)}


def _is_confirmed(run: Run, finished: Finished, name: str) -> bool:
    """Whether a remedy took effect in this attempt or an earlier one, as its steps or stage may be over."""
    value = run.attempts[-1].began.remedies[name]
    alike = (attempt.finished for attempt in run.experiment if attempt.began.remedies.get(name) == value)
    return any(each and name in each.applied for each in (finished, *alike))


def _unavailable(plan: Plan, events: list[Event]) -> dict[str, str]:
    """The remedies that cannot work for this trainer, each with the reason."""
    reasons: dict[str, str] = {}
    if plan.nodes * plan.nproc == 1:
        reasons["ddp"] = "there is one rank"
    elif plan.has_tasks:
        reasons["ddp"] = "the ranks are tasks of srun"
    if not events:
        silent = "the probe did not reach the trainer"
        reasons |= {name: silent for name, remedy in CATALOGUE.items() if remedy.by == "probe"}
    for event in of_type(events, Abilities):
        reasons |= event.unavailable
    reasons |= {event.remedy: event.reason for event in of_type(events, RemedyUnavailable)}
    return {name: reason for name, reason in reasons.items() if name not in plan.recipe.remedies}
