"""Whether to go on after a failure, and how."""

from typing import cast

from launcher.diagnosis.classes import DIVERGENCES
from launcher.policy.actions import Action
from launcher.policy.failures import Failure, since_progress
from launcher.policy.ladder import Climb, Options, last_good_step
from launcher.policy.remedies import CATALOGUE, Remedies
from launcher.policy.rules import Decision, Policy


def decide(policy: Policy, history: list[Failure], options: Options) -> Decision:
    """`history` holds the failures since the run was last launched; the last is the one to answer."""
    failure, streak = history[-1], since_progress(history)
    cls = failure.diagnosis.cls
    # Searching for unused parameters would only hide a NaN that starves a branch.
    hidden_nan = cls == "ddp_unused_parameters" and "nan_loss" in failure.diagnosis.related
    lead = "nan_loss" if hidden_nan else _ladder_of(policy, cls)
    before = last_good_step(failure) if lead in DIVERGENCES else None
    climb = Climb(policy, options, streak, _facts(history, streak, options), _added(streak))

    def stop(reason: str) -> Decision:
        return Decision("stop", reason, climb.in_force(_added(streak)), skipped=climb.skipped, before=before)

    if reason := _reason_to_stop(policy, history, streak, options):
        return stop(reason)
    if (index := climb.take(lead)) is None:
        tried = any(past.decision and lead in past.decision.rungs for past in streak[:-1])
        return stop("no remedy that is left can help" if tried else "no remedy can be applied")
    rungs = {lead: index}
    if hidden_nan and (index := climb.take(cls)) is not None:
        rungs[cls] = index

    rung = policy.ladders[lead][rungs[lead]]
    added = {name: climb.added[name] for name in rungs}
    repeats = sum(past.diagnosis.cls == cls for past in streak[:-1])
    # Waiting helps a fault to pass; it does nothing for a changed setting, and the queue waits by itself.
    waits = repeats and not rung.remedies and rung.action == "restart"
    return Decision(
        action=cast(Action, rung.action),  # `check` has seen to that
        reason=f"{lead}, rung {rungs[lead] + 1} of its ladder",
        remedies=climb.in_force(climb.added),
        rungs=rungs,
        added=added,
        skipped=list(dict.fromkeys(climb.skipped)),
        delay=min(policy.max_backoff, policy.backoff * 2 ** min(repeats - 1, 30)) if waits else 0.0,
        before=last_good_step(failure) if rung.action == "rollback" else None,
        depth=rung.depth,
        exclude=failure.diagnosis.host if rung.action == "exclude_node" else None,
    )


def _ladder_of(policy: Policy, cls: str) -> str:
    return "nan_loss" if cls == "collapse" and cls not in policy.ladders else cls


def _reason_to_stop(
    policy: Policy, history: list[Failure], streak: list[Failure], options: Options
) -> str | None:
    cls = history[-1].diagnosis.cls
    if cls == "cancelled":
        return "it was cancelled"
    if not policy.ladders.get(_ladder_of(policy, cls)):
        return "a restart cannot help"
    if not policy.restart:
        return "the policy never restarts"
    if sum(not past.free for past in history) >= options.attempts:
        return f"it has used its {options.attempts} attempts"
    if sum(not past.free for past in streak) > policy.failures:
        return f"it failed {len(streak)} times without progress"
    return None


def _added(streak: list[Failure]) -> dict[str, Remedies]:
    added: dict[str, Remedies] = {}
    for past in streak[:-1]:
        for cls, extra in (past.decision.added if past.decision else {}).items():
            added.pop(cls, None)  # the latest goes last, and so has the last word on a flag
            added[cls] = {name: value for name, value in extra.items() if not CATALOGUE[name].once}
    return added


def _facts(history: list[Failure], streak: list[Failure], options: Options) -> set[str]:
    failure = history[-1]
    cls, host = failure.diagnosis.cls, failure.diagnosis.host
    facts = set(failure.diagnosis.facts)
    for flag in ("static_graph", "find_unused_parameters"):  # a remedy overrides the script's setting
        if flag in failure.remedies:
            (facts.add if failure.remedies[flag] else facts.discard)(flag)
    derived = {
        "recurring": any(past.diagnosis.cls == cls for past in history[: -len(streak)]),
        "same_host": any((past.diagnosis.cls, past.diagnosis.host) == (cls, host) for past in streak[:-1]),
        "before_first_step": failure.step <= failure.start,
        "scheduler": options.scheduler,
    }
    return facts | {name for name, holds in derived.items() if holds}
