"""What a block's result depends on besides its arguments and attributes: variables, and torch's settings."""

from __future__ import annotations

import dis
import inspect
import sys
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator, NamedTuple

from ....shared.paths import is_installed
from ...autosave.randomness import global_generators

_DATA = (bool, int, float, list, dict, set)


class Slot(NamedTuple):
    """A place that holds a value."""

    get: Callable[[], Any]
    put: Callable[[Any], object]

    def fill(self, value: Any, stack: ExitStack) -> None:
        """Put `value` there until `stack` is closed."""
        before = self.get()
        stack.callback(lambda: self.get() is before or self.put(before))
        if value is not before:
            self.put(value)


@lru_cache(maxsize=None)
def variables(cls: type) -> dict[Any, Slot]:
    """The globals, closure cells and class attributes that a module's own code uses, each under a key."""
    slots: dict[Any, Slot] = {}
    pending: list[Any] = []
    for base in (base for base in cls.__mro__[:-1] if not base.__module__.startswith("torch.")):
        is_users = not is_installed(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        for name, value in vars(base).items():
            if name != "__init__" and isinstance(getattr(value, "__func__", value), FunctionType):
                pending.append(inspect.unwrap(getattr(value, "__func__", value)))
            elif is_users and type(value) in _DATA and not name.startswith("__"):
                slots[base, name] = Slot(partial(getattr, base, name), partial(setattr, base, name))
    seen = set()
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            for key, slot in _named_by(function):
                value = slot.get()
                if isinstance(value, FunctionType):
                    pending += [inspect.unwrap(value)] if _is_near(value, function) else []
                elif not (inspect.ismodule(value) or inspect.isclass(value)):
                    slots[key] = slot
    return slots


def _named_by(function: Any) -> Iterator[tuple[Any, Slot]]:
    names = function.__globals__
    for name in set(_global_names(function.__code__)) & names.keys():
        yield (id(names), name), Slot(partial(names.get, name), partial(names.__setitem__, name))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            slot = Slot(partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents"))
            slot.get()
            yield id(cell), slot


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()


def _is_near(helper: Any, caller: Any) -> bool:
    """Whether a helper is the user's, or in its caller's own file."""
    return helper.__globals__ is caller.__globals__ or not is_installed(helper.__code__.co_filename)


class Settings:
    """The random states, the autocast and the choice of attention kernels at the moment of its creation."""

    def __init__(self, devices: set[str]) -> None:
        self._torch = sys.modules["torch"]
        self._values = [(slot, slot.get()) for slot in self._slots()]
        self._autocasts = {device: self._autocast(device) for device in devices | {"cpu"}}

    def enter(self, stack: ExitStack) -> None:
        for slot, value in self._values:
            slot.fill(value, stack)
        for device, (is_on, dtype) in self._autocasts.items():
            if is_on or self._autocast(device)[0]:
                # A cached cast would tie a later forward pass to the graph that we throw away.
                stack.enter_context(self._torch.autocast(device, dtype, is_on, cache_enabled=False))
        stack.enter_context(self._torch.enable_grad())

    def _slots(self) -> Iterator[Slot]:
        for each in global_generators().values():
            is_pythons = hasattr(each, "getstate")
            yield Slot(each.getstate, each.setstate) if is_pythons else Slot(each.get_state, each.set_state)
        cuda = self._torch.backends.cuda
        for kernel in ("flash", "mem_efficient", "math", "cudnn"):
            if hasattr(cuda, f"enable_{kernel}_sdp"):
                yield Slot(getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))

    def _autocast(self, device: str) -> tuple[bool, Any]:
        torch = self._torch
        if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
            return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        if device == "cpu":
            return torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()
        return torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()
