"""Validates a policy at launch, so that a mistake in it does not wait for the first failure."""

from collections.abc import Collection

from launcher.diagnosis.classes import CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.policy import remedies
from launcher.policy.actions import ACTIONS
from launcher.policy.failures import Failure
from launcher.policy.ladder import rung_remedies
from launcher.policy.rules import FACTS, Policy, Rung
from launcher.util.errors import UsageError, nearest


def check(policy: Policy) -> None:
    for name in (*policy.forbid, *policy.allow):
        remedies.check_name(name)
    for key in ("nan_grace", "failures", "backoff", "max_backoff", "min_lr_scale", "space_wait"):
        if not getattr(policy, key) >= 0:
            raise UsageError(f"policy.{key} must be 0 or more.")
    for cls, ladder in policy.ladders.items():
        _check_word("failure class", cls, CLASSES)
        for number, rung in enumerate(ladder, 1):
            try:
                _check_rung(rung)
            except UsageError as error:
                raise UsageError(f"policy.ladders.{cls}, rung {number}: {error}") from None


def _check_rung(rung: Rung) -> None:
    _check_word("action", rung.action, ACTIONS)
    for fact in (*rung.when, *rung.unless):
        _check_word("fact", fact, FACTS)
    rung_remedies(rung, Failure(Diagnosis("unknown")))
    if rung.times < 1 or rung.depth < 1:
        raise UsageError("times and depth must be 1 or more.")


def _check_word(kind: str, word: str, choices: Collection[str]) -> None:
    if word not in choices:
        hint = nearest(word, choices) or f" Choose from: {', '.join(choices)}."
        raise UsageError(f"There is no {kind} {word!r}.{hint}")
