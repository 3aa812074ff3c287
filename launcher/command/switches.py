"""Applies the remedies that a recipe maps to its trainer's own arguments and environment variables."""

import math
from collections.abc import Iterator

from launcher.command.placeholders import fill
from launcher.policy.remedies import Remedies, Value
from launcher.run.plan import Plan
from launcher.run.recipe import Switch

OFF = ":false"  # ends the name of a switch that turns something off


class CannotScale(Exception):
    """An argument of the command cannot be multiplied by a remedy's factor."""


def find(plan: Plan, name: str, value: Value) -> Switch | None:
    return plan.recipe.remedies.get(name + OFF if value is False else name)


def _in_force(plan: Plan, remedies: Remedies) -> Iterator[tuple[Switch, Value]]:
    for name, value in remedies.items():
        if switch := find(plan, name, value):
            yield switch, value


def apply(plan: Plan, remedies: Remedies, values: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The trainer's arguments, with placeholders filled and remedies applied, and the variables to add."""
    words = [fill(word, values) for word in plan.command]
    env: dict[str, str] = {}
    for switch, value in _in_force(plan, remedies):
        own = values | {"value": f"{value:.12g}" if isinstance(value, float) else str(value).lower()}
        words += [fill(word, own) for word in switch.args]
        env |= {name: fill(text, own) for name, text in switch.env.items()}
        for name in switch.multiply:
            _scale(words, name, float(value), exact=bool(switch.divide))
        for name in switch.divide:
            _scale(words, name, 1 / float(value), exact=True)
    return words, env


def obstacle(plan: Plan, remedies: Remedies) -> str | None:
    """Why the recipe cannot apply these remedies, such as a batch of 3 to be halved. None if it can."""
    try:
        apply(plan, remedies, plan.vars)
    except CannotScale as error:
        return str(error)
    return None


def _scale(words: list[str], name: str, factor: float, exact: bool) -> None:
    """Rewrites the last `name=N` or `name N`, as that is the one that a trainer obeys."""
    for index in reversed(range(1, len(words))):
        head, equals, text = words[index].rpartition("=")
        if (head if equals else words[index - 1]) == name:
            words[index] = head + equals + _product(name, text, factor, exact)
            return
    raise CannotScale(f"the command does not set {name}")


def _product(name: str, text: str, factor: float, exact: bool) -> str:
    try:
        product = float(text) * factor
    except ValueError:
        raise CannotScale(f"{name} is {text!r}, which is not a number") from None
    if not text.isdecimal():
        return f"{product:.12g}"
    if exact and not math.isclose(product, round(product)):
        raise CannotScale(f"{name} is {text}, and {product:g} is not a whole number")
    return str(math.floor(product + 1e-9))
