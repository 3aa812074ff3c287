"""Finds the tensors in a batch or in a model's output, and copies such an object around other tensors."""

from __future__ import annotations

import copy
import sys
from typing import Any, Callable

from . import objects
from .objects import MAPPING, OBJECT, PLAIN, SEQUENCE, VIEW

_MOST = 10_000  # objects


class Template:
    """An object of any type, with the tensors and arrays in it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.views: list[Any] = []
        self._shared: dict[int, Any] = {}  # what a copy refers to, rather than copies
        module = sys.modules["torch"].nn.Module
        pending = [value]
        seen: set[int] = set()
        while pending and len(seen) < _MOST:
            item = pending.pop()
            if type(item) in PLAIN or id(item) in seen:
                continue
            seen.add(id(item))
            kind = objects.kind_of(item)
            if kind == VIEW:
                self.views.append(item)
            elif kind in (SEQUENCE, MAPPING, OBJECT) and not isinstance(item, (module, type)):
                pending += reversed(list(objects.members(item).values()))
            else:
                self._shared[id(item)] = item

    @property
    def tensors(self) -> list[Any]:
        return [view for view in self.views if hasattr(view, "detach")]

    def copy(self, replace: Callable[[Any], Any]) -> Any:
        """A deep copy in which each tensor is `replace(tensor)`."""
        return copy.deepcopy(
            self.value, {**self._shared, **{id(each): replace(each) for each in self.tensors}}
        )
