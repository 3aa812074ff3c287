"""Whether the names of the functions on a stack suggest an evaluation. The probe and diagnosis both ask."""

from __future__ import annotations

import re
from typing import Iterable

_EVALUATES = re.compile(r"eval(uat(e|ion))?|val(id(at(e|ion))?)?|test|predict(ion)?|inference")
_TRAINS = re.compile(r"train(ing)?|fit|backward|closure|finetune")


def names_evaluation(functions: Iterable[str]) -> bool:
    """`functions` has the outermost first. The innermost one that speaks of either activity decides."""
    for name in reversed(list(functions)):
        words = re.findall(r"[A-Z]?[a-z]+", name)
        if any(_TRAINS.fullmatch(word.lower()) for word in words):
            return False
        if any(_EVALUATES.fullmatch(word.lower()) for word in words):
            return True
    return False
