"""Where the script stands: its calls, and the variables of the `for` loops that it is in.

An autosave cannot hold these. Only the fast-forward brings them back, so the landing checks them.
"""

from __future__ import annotations

import dis
import os
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...shared.paths import is_under
from .. import call_stack
from ..model import fingerprints


class Position(NamedTuple):
    calls: list[str]
    lines: list[int]
    counters: dict[str, int]  # the loops' variables; a checksum for one that is no integer

    @classmethod
    def now(cls) -> Position:
        stack, counters = frames(), {}
        for name, frame in stack.items():
            names = _loop_variables(frame.f_code, frame.f_lasti)
            for variable, value in call_stack.variables(frame) if names else ():
                if variable in names and type(value) in (int, float, str):
                    number = value if type(value) is int else fingerprints.checksum(value) % 4096
                    counters[f"{variable} in {name}"] = number
        return cls(list(stack), [frame.f_lineno for frame in stack.values()], counters)


def difference(saved: Position, first: Position, is_same_start: bool) -> str | None:
    """How the script's position differs from `saved`. `first` is where that run took its first step.

    A script that has resumed from its own checkpoint may count in another way. Only the loops that have not
    moved must then agree, such as one over folds.
    """
    now = Position.now()
    if now.calls != saved.calls or (is_same_start and now.lines != saved.lines):
        return "the script has come to that step by other calls"
    for name, value in saved.counters.items():
        must_agree = is_same_start or first.counters.get(name) == value
        if must_agree and now.counters.get(name, value) != value:
            return f"its loop variable {name} is {now.counters[name]}, and was {value}"
    return None


def frames() -> dict[str, FrameType]:
    """The frames of the script and of its frameworks by their names, the outermost first."""
    found: dict[str, FrameType] = {}
    for frame in reversed(list(call_stack.frames())):
        package = frame.f_globals.get("__name__", "").split(".")
        if package[:2] == ["torch", "_dynamo"] and found:  # the frames of compiled code vary
            break
        if package[0] != "torch" and not is_standard(frame.f_code.co_filename):
            name = f"{frame.f_code.co_name}()"
            while name in found:
                name += "'"
            found[name] = frame
    return found


@lru_cache(maxsize=None)
def is_standard(file: str | None) -> bool:
    """Whether a module with this file is part of Python."""
    if file is None or file.startswith("<frozen"):
        return True
    return is_under(file, os.path.dirname(os.__file__)) and "-packages" + os.sep not in file


@lru_cache(maxsize=256)
def _loop_variables(code: CodeType, offset: int) -> set[str]:
    """The names that are bound by the `for` loops around the instruction at `offset`."""
    names: set[str] = set()
    pending = 0
    for step in dis.get_instructions(code):
        if step.opname == "FOR_ITER":
            pending = int(step.offset <= offset < step.argval)
        elif pending and step.opname == "UNPACK_SEQUENCE":
            pending += step.argval - 1
        elif pending and step.opname.startswith("STORE_"):
            # From Python 3.13 one instruction may store two variables, or store one and load another.
            both: Any = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            stored = both[: min(pending, step.opname.count("STORE_"))]
            names.update(stored)
            pending -= len(stored)
        elif step.opname != "EXTENDED_ARG":
            pending = 0
    return names
