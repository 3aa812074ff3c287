"""Decides after a failure whether to stop or to try again, and with which action and remedies."""

from typing import cast

from launcher.diagnosis.classes import DIVERGENCES, NEED_A_FIX, FailureClass
from launcher.policy.actions import Action
from launcher.policy.failures import Failure, current_streak
from launcher.policy.ladder import LadderSearch, Options, last_good_step
from launcher.policy.remedies import CATALOGUE, Remedies
from launcher.policy.rules import Decision, Policy

# For a policy that has no ladder for the class, as the stored ones of earlier releases have none.
BORROWED_LADDERS: dict[FailureClass, FailureClass] = {"collapse": "nan_loss", "desync": "hang"}


def decide(policy: Policy, history: list[Failure], options: Options) -> Decision:
    """Respond to the last failure in `history`, which holds all since the run was last launched."""
    failure, streak = history[-1], current_streak(history)
    cls = failure.diagnosis.cls
    # A NaN can make a model skip a branch. find_unused_parameters alone would then just hide the NaN.
    hidden_nan = cls == "ddp_unused_parameters" and "nan_loss" in failure.diagnosis.related
    lead: FailureClass = "nan_loss" if hidden_nan else _ladder_of(policy, cls)
    before = last_good_step(failure) if lead in DIVERGENCES else None
    search = LadderSearch(policy, options, streak, _facts(history, streak, options), _added(streak))

    def stop(reason: str) -> Decision:
        # A remedy for this class that the probe has refused would end a resumed run too.
        in_force = search.in_force(search.added | {lead: search.kept(lead)})
        return Decision("stop", reason, in_force, skipped=search.skipped, before=before)

    if reason := _reason_to_stop(policy, history, streak, options):
        return stop(reason)
    if (index := search.take(lead)) is None:
        tried = any(past.decision and lead in past.decision.rungs for past in streak[:-1])
        if tried or search.skipped:
            return stop("no remedy that is left can help" if tried else "no remedy can be applied")
        return stop(_reason_without_rungs(cls))
    rungs = {lead: index}
    if hidden_nan and (index := search.take(cls)) is not None:
        rungs[cls] = index

    rung = policy.ladders[lead][rungs[lead]]
    added = {name: search.added[name] for name in rungs}
    repeats = sum(past.diagnosis.cls == cls for past in streak[:-1])
    # Back off only before a plain restart, to let a transient fault pass. A remedy gains nothing by a wait,
    # and a requeue waits anyway.
    waits = repeats and not rung.remedies and rung.action == "restart"
    return Decision(
        action=cast(Action, rung.action),  # validated by `check`
        reason=f"{lead}, rung {rungs[lead] + 1} of its ladder",
        remedies=search.in_force(search.added),
        rungs=rungs,
        added=added,
        skipped=list(dict.fromkeys(search.skipped)),
        delay=min(policy.max_backoff, policy.backoff * 2 ** min(repeats - 1, 30)) if waits else 0.0,
        before=last_good_step(failure) if rung.action == "rollback" else None,
        depth=rung.depth,
        exclude=failure.diagnosis.host if rung.action == "exclude_node" else None,
    )


def _ladder_of(policy: Policy, cls: FailureClass) -> FailureClass:
    return cls if cls in policy.ladders else BORROWED_LADDERS.get(cls, cls)


def _reason_to_stop(
    policy: Policy, history: list[Failure], streak: list[Failure], options: Options
) -> str | None:
    cls = history[-1].diagnosis.cls
    if cls == "cancelled":
        return "it was cancelled"
    if not policy.ladders.get(_ladder_of(policy, cls)):
        return _reason_without_rungs(cls)
    if not policy.restart:
        return "the policy never restarts"
    if sum(not past.free for past in history) >= options.attempts:
        return f"it has used its {options.attempts} attempts"
    if sum(not past.free for past in streak) > policy.failures:
        return f"it failed {len(streak)} times without progress"
    return None


def _reason_without_rungs(cls: FailureClass) -> str:
    return "a restart cannot help" if cls in NEED_A_FIX else "no remedy can be applied"


def _added(streak: list[Failure]) -> dict[FailureClass, Remedies]:
    """The remedies that this streak's earlier decisions added, by class of failure."""
    added: dict[FailureClass, Remedies] = {}
    for past in streak[:-1]:
        for cls, extra in (past.decision.added if past.decision else {}).items():
            added.pop(cls, None)  # move it to the end, so that the latest setting of a flag wins
            added[cls] = {name: value for name, value in extra.items() if not CATALOGUE[name].once}
    return added


def _facts(history: list[Failure], streak: list[Failure], options: Options) -> set[str]:
    """The facts that hold for the last failure, for a rung's `when` and `unless`."""
    failure = history[-1]
    cls, host = failure.diagnosis.cls, failure.diagnosis.host
    facts = set(failure.diagnosis.facts)
    for flag in ("static_graph", "find_unused_parameters"):  # a remedy overrides the script's setting
        if flag in failure.remedies:
            (facts.add if failure.remedies[flag] else facts.discard)(flag)
    derived = {
        "recurring": any(past.diagnosis.cls == cls for past in history[: -len(streak)]),
        "same_host": any((past.diagnosis.cls, past.diagnosis.host) == (cls, host) for past in streak[:-1]),
        "only_this_host": {past.diagnosis.host for past in history[:-1] if past.diagnosis.cls == cls}
        == {host},
        "before_first_step": failure.step <= failure.start,
        "scheduler": options.scheduler,
    }
    return facts | {name for name, holds in derived.items() if holds}
