"""Finds the modules and the collections of tensors that can be reached from the script's variables."""

from __future__ import annotations

import sys
from collections import deque
from types import FunctionType, ModuleType
from typing import Any, Iterator

from .. import call_stack

_DEPTH = 4  # as in `trainer.callbacks[2].ema.shadow`
_MOST_ITEMS = 10_000  # a larger collection is data
_MOST_OBJECTS = 20_000
_PLAIN = (type(None), bool, int, float, str, bytes)


def holders() -> Iterator[tuple[str, str, Any]]:
    """Yield (function, variable name, object) for each outermost module and each collection of tensors.

    The outer frames come first, so that an object keeps its name wherever the script is at the moment.
    """
    torch = sys.modules["torch"]
    data = torch.utils.data
    opaque = (type, ModuleType, FunctionType, torch.Tensor, data.Dataset, data.DataLoader)
    scopes = [(frame.f_code.co_name, call_stack.variables(frame)) for frame in call_stack.frames()]
    scopes.append(("<module>", list(vars(sys.modules["__main__"]).items())))  # globals outlast their frame
    seen: dict[int, Any] = {}
    for function, variables in reversed(scopes):
        queue = deque((name, value, 0) for name, value in variables if not name.startswith("__"))
        limit = len(seen) + _MOST_OBJECTS
        while queue and len(seen) < limit:
            name, value, depth = queue.popleft()
            kind = type(value)
            if id(value) in seen or issubclass(kind, opaque):
                continue
            seen[id(value)] = value
            members = members_of(value)
            if issubclass(kind, torch.nn.Module):
                seen.update((id(module), module) for module in torch.nn.Module.modules(value))
                members = [member for member in members if member[0] not in ("._parameters", "._buffers")]
                yield function, name, value
            elif members and issubclass(type(members[0][1]), torch.Tensor):
                yield function, name, value
            if depth < _DEPTH and not issubclass(kind, torch.optim.Optimizer):
                queue.extend((name + key, member, depth + 1) for key, member in members)


def members_of(value: Any) -> list[tuple[str, Any]]:
    """The items or attributes of an object, each with the suffix that names it, as in `[2]` or `.ema`."""
    if type(value) in (list, tuple):
        is_worth_it = value and len(value) <= _MOST_ITEMS and type(value[0]) not in _PLAIN
        return [(f"[{index}]", item) for index, item in enumerate(value)] if is_worth_it else []
    return [
        (f".{key}", item) for key, item in call_stack.fields(value, _MOST_ITEMS) if type(item) not in _PLAIN
    ]
