"""Replaces a function of somebody else's, if this version of their library has it."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable


def around(owner: Any, name: str, advice: Callable[..., Any]) -> bool:
    """Make `owner.name(...)` call `advice(original, ...)`. False if there is no such function."""
    original = getattr(owner, name, None)
    if owner is None or original is None:
        return False
    setattr(owner, name, _wrap(original, advice))
    return True


def _wrap(original: Any, advice: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return advice(original, *args, **kwargs)

    return wrapper


def wrapper_code() -> Any:
    """The code object that all our wrappers share."""
    return _wrap(print, print).__code__


def around_everywhere(module: Any, name: str, advice: Callable[..., Any]) -> bool:
    """As `around`, and also in the modules that have already run `from module import name`."""
    original = getattr(module, name, None)
    if not around(module, name, advice):
        return False
    for other in list(sys.modules.values()):
        # Not getattr or vars, which would make a lazy module load itself.
        if issubclass(type(other), type(sys)):
            names = object.__getattribute__(other, "__dict__")
            if names.get(name) is original:
                names[name] = getattr(module, name)
    return True
