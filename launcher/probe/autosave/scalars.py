"""Chooses between a saved number, flag or text and the one that the fast-forward has left in its place."""

from __future__ import annotations

import copy
import os
import sys
from collections import deque
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple

from . import clocks, objects
from .capture import DATA_FROM, Baseline
from .objects import PLAIN

MISSING: Any = object()
_COUNTS = PLAIN - {float}


class Member(NamedTuple):
    holder: Any
    name: str
    path: str
    saved: Any
    live: Any


class Scalars:
    """The rules of one landing.

    With the same start and command the saved value stands. After an edit or a remedy's flag it yields to
    what the new code has computed in the dry steps. `before_dry` is then the state in which those began, and
    `first` is that at the first step.
    """

    def __init__(
        self,
        spans: clocks.Spans,
        optimizers: list[Any],
        same_start: bool,
        first: Baseline,
        before_dry: Baseline | None,
    ) -> None:
        self.spans, self.same_start, self.first, self.before_dry = spans, same_start, first, before_dry
        self.kept: str | None = None  # a member that differs, and is left as it is
        parts = (part for each in optimizers for part in (each, *each.param_groups, *each.state.values()))
        self._in_optimizers = set(map(id, parts))

    def member(self, member: Member, has_changed: bool, is_record: bool) -> Any:
        """The member's value. A record is put back whole."""
        holder, name, path, saved, live = member
        if type(saved) is type(live) is float:
            reading = clocks.carried_over(saved, live, self.spans)
            if reading is not None:
                return reading
        if not has_changed:
            return saved if live is MISSING and isinstance(holder, (list, tuple, deque)) else live
        if _is_in_other_folder(saved, live):
            return live
        if live is MISSING or is_record or not self._keeps(saved, live, holder, name):
            return saved
        self._note(path, saved, live)
        return live

    def _keeps(self, saved: Any, live: Any, holder: Any, name: str) -> bool:
        # After its own resume a script may count in another way, as in `start + i`. Its counts and flags must
        # stay consistent with each other, so only its measurements are put back.
        if not self.same_start and type(saved) in _COUNTS:
            return not (id(holder) in self._in_optimizers or _counts_from_zero(holder))
        if self.before_dry is None or self.before_dry.had(holder, name, live):
            return False
        # Dry steps run a model or a data set only now and then, so what changes in each call lags behind.
        torch = sys.modules["torch"]
        is_skipped = isinstance(holder, (torch.nn.Module, torch.utils.data.Dataset))
        return not is_skipped or self.first.token(holder, name) == self.before_dry.token(holder, name)

    def sequence(self, saved: list[Any], sequence: Any, path: str) -> Any:
        """Give a sequence of plain values its content. For a tuple, the result may be a new one."""
        live = objects.items_of(sequence)
        if sorted(map(ascii, live)) != sorted(map(ascii, saved)):  # and not merely shuffled
            is_setting = max(len(live), len(saved)) < DATA_FROM
            if is_setting and self.before_dry and not self.before_dry.had_values(sequence):
                self._note(path, saved, live)
                return sequence
            if len(live) == len(saved):
                saved = [now if _is_in_other_folder(then, now) else then for then, now in zip(saved, live)]
        return sequence if ascii(live) == ascii(saved) else objects.refill(sequence, saved)

    def _note(self, path: str, saved: Any, live: Any) -> None:
        if self.kept is None and (type(saved) is not type(live) or saved != live):
            self.kept = path


@contextmanager
def keeping_rates(optimizers: list[Any]) -> Iterator[None]:
    """Under a new command the learning rates must come from its schedule, or a remedy would be undone."""
    groups = [group for each in optimizers for group in each.param_groups if "lr" in group]
    rates = [(group["lr"], copy.deepcopy(group["lr"])) for group in groups]
    yield
    for group, (rate, value) in zip(groups, rates):
        group["lr"] = rate
        if hasattr(rate, "copy_"):
            rate.data.copy_(value)


def _counts_from_zero(holder: Any) -> bool:
    """Whether it is a scheduler, or a dataclass such as those in which frameworks keep their progress."""
    kind = type(holder)
    return hasattr(kind, "__dataclass_fields__") or any(
        base.__name__.endswith("LRScheduler") for base in kind.__mro__
    )


def _is_in_other_folder(saved: Any, live: Any) -> bool:
    """Whether both are paths of one name, as a script makes them that has a new output folder."""
    are_paths = type(saved) is type(live) is str and os.sep in saved and os.sep in live
    return are_paths and os.path.basename(saved) == os.path.basename(live)
