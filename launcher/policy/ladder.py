"""Searches a failure class's ladder for the next rung that can be used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

from launcher.diagnosis.classes import FailureClass
from launcher.policy import remedies
from launcher.policy.failures import Failure
from launcher.policy.remedies import CATALOGUE, Remedies
from launcher.policy.rules import Policy, Rung

OPT_IN = ("skip_batches",)  # remedies that are used only if `policy.allow` names them


@dataclass
class Options:
    """What the run's limits, its executor and its recipe allow the policy to do."""

    attempts: int = 100
    scheduler: bool = False  # the job can be requeued
    excludable: Callable[[], bool] = lambda: False  # can it run without the faulty node? Slow to ask
    obstacle: Callable[[Remedies], str | None] = lambda remedies: None  # why this set cannot be carried out


@dataclass
class LadderSearch:
    """The search for a response to one failure. It records the rungs that it skips, and why."""

    policy: Policy
    options: Options
    streak: list[Failure]  # see `current_streak`; the last one is being decided
    facts: set[str]
    added: dict[FailureClass, Remedies]  # the remedies of each class's current rung, the latest last
    skipped: list[str] = field(default_factory=list)

    def in_force(self, added: dict[FailureClass, Remedies]) -> Remedies:
        """The remedies for the next attempt: those from before this streak, combined with `added`."""
        # Keep the remedies with which the run got past its earlier failures.
        total = {name: value for name, value in self.streak[0].remedies.items() if not CATALOGUE[name].once}
        for extra in added.values():
            total = remedies.combine(total, extra)
        return total

    def take(self, cls: FailureClass) -> int | None:
        """Replace this class's current rung with the next usable one. Returns its index, or None."""
        costly = [past.decision for past in self.streak[:-1] if past.decision and not past.free]
        taken = [decision for decision in costly if cls in decision.rungs]
        others = {other: extra for other, extra in self.added.items() if other != cls}
        for index, rung in enumerate(self.policy.ladders.get(cls, [])):
            if sum(decision.rungs[cls] == index for decision in taken) >= rung.times or not self._fits(rung):
                continue
            extra = rung_remedies(rung, self.streak[-1])
            own = remedies.combine(self.kept(cls), extra) if rung.adds else extra
            total = self.in_force(others | {cls: own})
            tried = [
                past.remedies for past in self.streak if past.diagnosis.cls == self.streak[-1].diagnosis.cls
            ]
            tried += [decision.remedies for decision in taken]
            if (extra and total in tried) or any(self._is_off(name) for name in extra):
                continue
            if obstacle := self._obstacle(rung, extra, total):
                self.skipped.append(f"{' and '.join(remedies.describe(extra)) or rung.action}: {obstacle}")
                continue
            self.added = others | {cls: own}
            return index
        return None

    def kept(self, cls: FailureClass) -> Remedies:
        """The remedies of this class's current rung, without those that turned out not to work."""
        unavailable = self.streak[-1].unavailable
        return {name: value for name, value in self.added.get(cls, {}).items() if name not in unavailable}

    def _fits(self, rung: Rung) -> bool:
        fits = self.facts.issuperset(rung.when) and self.facts.isdisjoint(rung.unless)
        return fits and (rung.action != "exclude_node" or self.options.excludable())

    def _is_deterministic(self) -> bool:
        # A kill comes from outside and has no message to compare, so it must repeat once more.
        needed = 3 if self.streak[-1].diagnosis.cls == "killed" else 2
        latest = self.streak[-needed:]
        return len(latest) == needed and all(later.repeats(earlier) for earlier, later in pairwise(latest))

    def _is_off(self, name: str) -> bool:
        return name in OPT_IN and name not in self.policy.allow

    def _obstacle(self, rung: Rung, extra: Remedies, total: Remedies) -> str | None:
        for name in extra:
            if name in self.policy.forbid:
                return f"{name} is forbidden"
            if CATALOGUE[name].numerics and not self.policy.numerics:
                return "the policy keeps the numerics"
            if reason := self.streak[-1].unavailable.get(name):
                return reason
        if reason := self.streak[-1].unavailable.get(rung.action):
            return reason
        if rung.action == "restart" and not extra and self._is_deterministic():
            return "it has failed the same way after the same work"
        if rung.action == "requeue" and not self.options.scheduler:
            return "there is no job that the launcher may requeue"
        if "lr_scale" in extra and float(total["lr_scale"]) < self.policy.min_lr_scale:
            return "that is below policy.min_lr_scale"
        return self.options.obstacle(total) if extra else None


def last_good_step(failure: Failure) -> int:
    return max(0, failure.step - 1 if failure.onset is None else failure.onset)


def rung_remedies(rung: Rung, failure: Failure) -> Remedies:
    spike = f"{last_good_step(failure) + 1}-{failure.step + 1}"
    return remedies.parse(word.replace("{spike}", spike) for word in rung.remedies)
