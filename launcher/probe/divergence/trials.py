"""Recognises trials: models that a script may abandon, in a hyperparameter search or an LR range test."""

from __future__ import annotations

import ast
import linecache
import numbers
import sys
import weakref
from functools import lru_cache
from types import CodeType
from typing import TYPE_CHECKING, Any, Tuple

from .. import call_stack
from ..model import fingerprints
from ..model.tensors import weak_storage

if TYPE_CHECKING:
    from ..stages import Stage

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LEAST_GROWTH = 1.02  # the factor by which a range test's learning rate grows in each step

_Calls = Tuple[Tuple[CodeType, int], ...]


class Series:
    """The models whose optimizers were constructed from the same call stack, as in a loop."""

    def __init__(self, calls: _Calls) -> None:
        self.calls = calls
        self.settings: set[int] = set()
        self.count = 0
        self._memory: list[Any] = []  # weak references to the storages of the latest model
        self._first_weights = 0

    def add(self, optimizer: Any) -> bool:
        """Add the optimizer's model. False if it is the last model again, say with more layers unfrozen."""
        shapes, settings, weights = fingerprints.traits(optimizer, [])
        memory = list(map(weak_storage, fingerprints.readable(fingerprints.parameters(optimizer))))
        is_same = not memory or not _addresses(memory).isdisjoint(_addresses(self._memory))
        if self.count and is_same and weights != self._first_weights:
            return False
        self._memory, self._first_weights = memory, weights
        self.settings.add(fingerprints.checksum((shapes, settings, _rate(optimizer))))
        self.count += 1
        return True

    def is_looped(self) -> bool:
        """Whether the script is now inside a loop that also constructed the optimizer."""
        return any(
            code.co_firstlineno <= first <= min(then, now) and max(then, now) <= last
            for (code, then), (same, now) in zip(self.calls, _calls())
            if code is same
            for first, last in _loops(code.co_filename)
        )


class Training:
    """The use of one optimizer: its series, its stage, and how its learning rate has moved."""

    def __init__(self, number: int, series: Series, is_new_model: bool) -> None:
        self.number, self.series, self.is_new_model = number, series, is_new_model
        self.stage: Stage | None = None
        self.functions = {frame.f_code for frame in call_stack.frames()}  # on the stack at its first update
        self.diverged = False  # whether it has been reported as diverged
        self.is_pooled = False  # it is one of a worker process's tasks
        self._rate = self._growth = 0.0
        self._climbs = self._rises = 0

    @property
    def is_search(self) -> bool:
        """Whether it is one trial of a search.

        Folds and seeds share their settings, and each is a result. Trials differ, and only one is kept.
        """
        return len(self.series.settings) > 1 or self.is_pooled

    @property
    def is_range_test(self) -> bool:
        """Whether its learning rate grows by a constant factor, which no warm-up's does."""
        return self._climbs >= 3 and not (self.stage and self.stage.has_checkpoint)

    @property
    def is_ramping(self) -> bool:
        """Whether its learning rate keeps rising, as in a warm-up or a linear range test.

        Only a range test is abandoned while its rate still rises.
        """
        return self._rises >= 3 and not (self.stage and self.stage.has_checkpoint)

    def note_rate(self, optimizer: Any) -> None:
        rate = _rate(optimizer)
        growth = rate / self._rate if self._rate else 0.0
        is_steady = growth > _LEAST_GROWTH and abs(growth - self._growth) < 1e-4 * growth
        self._rises = self._rises + 1 if growth > 1 else 0
        self._rate, self._growth, self._climbs = rate, growth, self._climbs + 1 if is_steady else 0


class Trainings:
    """The `Training` of each optimizer that has taken a step."""

    def __init__(self) -> None:
        self.latest: Training | None = None
        self.count = 0
        self._made: weakref.WeakKeyDictionary[Any, _Calls] = weakref.WeakKeyDictionary()
        self._known: weakref.WeakKeyDictionary[Any, Training] = weakref.WeakKeyDictionary()
        self._series: dict[_Calls, Series] = {}

    def built(self, optimizer: Any) -> None:
        self._made.setdefault(optimizer, _calls())

    def of(self, optimizer: Any) -> Training | None:
        return self._known.get(optimizer)

    def begin(self, optimizer: Any) -> Training:
        calls = self._made.pop(optimizer, ())
        series = self._series.setdefault(calls, Series(calls)) if calls else Series(calls)
        self.count += 1
        self._known[optimizer] = Training(self.count, series, series.add(optimizer))
        return self._known[optimizer]


def _rate(optimizer: Any) -> float:
    """The learning rate; or 0 if it is a tensor, as reading that would wait for the device."""
    rate = optimizer.param_groups[0].get("lr")
    return float(rate) if isinstance(rate, (float, numbers.Real)) else 0.0


def _addresses(memory: list[Any]) -> set[int]:
    return {each.cdata for each in memory}


def _calls() -> _Calls:
    """The call stack from the script's top level inwards, without the frames that started the script."""
    calls = []
    for frame in call_stack.frames():
        calls.append((frame.f_code, frame.f_lineno))
        if frame.f_code.co_name == "<module>" and frame.f_globals is vars(sys.modules["__main__"]):
            break
    return tuple(reversed(calls))


@lru_cache(maxsize=None)
def _loops(path: str) -> list[tuple[int, int]]:
    """The first and the last line of each loop in a source file."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(path))))
    except (SyntaxError, ValueError):  # the file has been edited since it was imported
        return []
    return [(node.lineno, node.end_lineno or 0) for node in nodes if isinstance(node, _LOOPS)]
