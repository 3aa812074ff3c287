"""Reads the script's call stack and local variables, to learn where its training loop stands.

They are read at the first update, at saves, and at steps 2, 4, 8 and so on.
"""

from __future__ import annotations

import inspect
import os
import sys
import zlib
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any, Iterable, Iterator

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST = 300
_LARGEST = 10**9  # beyond it a number is a time or a seed


def frames() -> Iterator[FrameType]:
    """The frames of the current thread, the innermost first, without the launcher's own."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith((_OURS + "probe", _OURS + "warm", "<frozen")):
            yield frame
        frame = frame.f_back


def integers() -> dict[str, int]:
    """The script's numeric variables, which may count steps or epochs; the innermost frames first.

    Each is named after its function, as in `train:epoch` and `train:self.step`.
    """
    plain: dict[str, int] = {}
    inner: dict[str, int] = {}
    for frame in frames():
        for name, value in variables(frame):
            name = f"{frame.f_code.co_name}:{name}"
            plain.update(_as_numbers([(name, value)]))
            inner.update(_as_numbers((f"{name}.{key}", item) for key, item in fields(value, _MOST)))
    whole_first = sorted({**plain, **inner}.items(), key=lambda entry: entry[1] >= _LARGEST)
    return dict(whole_first[:_MOST])


def _as_numbers(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, int]]:
    """Yield small integers as they are, and strings and floats as large numbers made from a hash.

    A string or a rate may identify a fold or a trial. It may also be a secret, so only 12 bits are kept.
    """
    for name, value in named:
        if type(value) is int and 0 <= value < _LARGEST:
            yield name, value
        elif type(value) is float or (type(value) is str and len(value) < 200 and "__" not in name):
            yield name, _LARGEST + zlib.crc32(ascii(value).encode()) % 4096 * _LARGEST


def fields(value: Any, most: int) -> list[tuple[str, Any]]:
    """A dictionary's named items or an object's attributes, unless there are more than `most`."""
    if not issubclass(type(value), (dict, type, ModuleType)):
        with suppress(AttributeError):  # bypasses `__getattr__`, so that none of the script's code runs
            value = object.__getattribute__(value, "__dict__")
    items = list(dict.items(value)) if issubclass(type(value), dict) and dict.__len__(value) <= most else []
    return [(key, item) for key, item in items if type(key) is str]


def variables(frame: FrameType) -> list[tuple[str, Any]]:
    """A frame's local variables, read so that their lifetime does not change."""
    names, code = frame.f_locals, frame.f_code
    found = list(names.items())
    # Before Python 3.13 the frame holds on to this copy, which would keep a step's tensors alive.
    # If there is a further reference, the script holds it from `locals()`, and the copy must stay.
    is_copy = code.co_flags & inspect.CO_OPTIMIZED and type(names) is dict
    if is_copy and sys.getrefcount(names) <= 3 and sys.gettrace() is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            names.pop(name, None)
    return found


def call_site() -> int:
    """A checksum of the call stack. It is the same whenever the script gets here by the same calls."""
    calls = [(frame.f_code.co_name, frame.f_lineno) for frame in frames()]
    return zlib.crc32(ascii(calls).encode())
