"""Copies the state on which a block is called, so that a second call neither sees nor makes any change."""

from __future__ import annotations

import copy
import enum
import sys
import weakref
from collections import deque
from contextlib import ExitStack
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, Callable

from ...autosave.position import is_standard
from ...autosave.randomness import is_generator
from . import surroundings
from .surroundings import Slot

_SMALL = 2**14  # elements. Running statistics change without a trace in their version, so they are copied.
_MOST_OBJECTS = 5000
_MOST_ITEMS = 1000  # a longer collection is data, whose items are not looked into
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))
_copies: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()  # blocks share a mask's copy


class Unrepeatable(Exception):
    """A block's call cannot be repeated exactly. The message says why."""


class Snapshot:
    """A call's arguments, the attributes of the modules in its reach and their variables, as they are now.

    Arguments and small tensors are copied. Weights and other large tensors are `shared`, and must not change.
    Nothing in it refers to an autograd graph, which would keep both alive for ever.
    """

    def __init__(self, block: Any, args: Any, kwargs: Any) -> None:
        self._torch = sys.modules["torch"]
        self.shared: list[tuple[Any, int]] = []  # each with its version
        self.originals: list[Any] = []  # the tensors in its reach, until `seal`
        self._copied: dict[int, tuple[Any, int]] = {}  # by the copy's id: the original, and its version
        self._needs_copy: dict[int, bool] = {}
        self._arguments = set(map(id, tensors_in((args, kwargs))))
        copier = _Copier(self._freeze)
        self._call = copier.copy((block, args, kwargs))[1:]
        self._slots: dict[Any, tuple[Slot, Any]] = {}
        for module in copier.modules:  # it grows meanwhile
            _check_hooks(module, is_inner=module is not block)
            own = Slot(partial(vars, module), partial(object.__setattr__, module, "__dict__"))
            self._slots[id(module)] = own, copier.attributes(vars(module))
            for key, slot in surroundings.variables(module.__class__).items():
                if key not in self._slots:
                    self._slots[key] = slot, copier.copy(slot.get())
        self._modules = set(map(id, copier.modules))

    def seal(self) -> None:
        """Called when the block has returned."""
        for key, (original, version) in self._copied.items():
            self._needs_copy[key] = original._version != version or not original.requires_grad
        self._copied.clear()
        self.originals.clear()

    @property
    def is_intact(self) -> bool:
        return all(tensor._version == version for tensor, version in self.shared)

    def enter(self, stack: ExitStack) -> Any:
        """Put a copy of it in place of the live state until `stack` is closed. Returns the arguments."""
        copier = _Copier(self._thaw)
        for key, (slot, value) in self._slots.items():
            slot.fill(copier.attributes(value) if key in self._modules else copier.copy(value), stack)
        return copier.copy(self._call)

    def _freeze(self, tensor: Any) -> Any:
        torch = self._torch
        self.originals.append(tensor)
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
        # An argument may be changed by the block, or after it, as in `x += block(x)`.
        if not (is_plain and (id(tensor) in self._arguments or tensor.numel() <= _SMALL)):
            kept = tensor if tensor.is_leaf else tensor.detach().requires_grad_()
            self.shared.append((kept, kept._version))
            return kept
        key = id(tensor), tensor._version, tensor.requires_grad
        kept = _copies.get(key)
        if kept is None or kept.original() is not tensor:
            kept = _duplicate(tensor).requires_grad_(tensor.requires_grad)
            if tensor.numel() > _SMALL:
                kept.original, _copies[key] = weakref.ref(tensor), kept
        self._copied[id(kept)] = tensor, tensor._version
        return kept

    def _thaw(self, tensor: Any) -> Any:
        if not self._needs_copy.get(id(tensor)):
            return tensor
        return tensor.clone() if tensor.requires_grad else _duplicate(tensor)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, sys.modules["torch"].Tensor) else []


def _duplicate(tensor: Any) -> Any:
    """A copy with the same strides, as they choose the kernel, and as an expanded mask must stay small."""
    tensor = tensor.detach()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if tensor.is_contiguous() or not 0 < span <= 4 * tensor.numel():
        return tensor.clone()
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride()).detach()


def _check_hooks(module: Any, is_inner: bool) -> None:
    """The block's own hooks run outside the part that is repeated. `weight_norm`'s only set attributes."""
    nn = sys.modules["torch"].nn
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    shared = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    if is_inner and (
        shared or any(not type(each).__module__.startswith("torch.nn.utils.") for each in hooks)
    ):
        raise Unrepeatable("the hooks inside its blocks would run twice")
    if isinstance(module, nn.RNNBase) and module.dropout and module.training:
        raise Unrepeatable("the dropout of a recurrent layer cannot be repeated")


class _Copier:
    """Copies containers and plain objects in depth. Modules stay themselves, and are listed."""

    def __init__(self, on_tensor: Callable[[Any], Any]) -> None:
        self.modules: list[Any] = []
        self._on_tensor = on_tensor
        self._done: dict[int, Any] = {}

    def attributes(self, names: dict[str, Any]) -> dict[str, Any]:
        return {name: value if "_hooks" in name else self.copy(value) for name, value in names.items()}

    def copy(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._done:
            if len(self._done) > _MOST_OBJECTS:
                raise Unrepeatable("its blocks refer to too much state")
            self._done[id(value)] = self._copy(value)
        return self._done[id(value)]

    def _copy(self, value: Any) -> Any:
        cls: type = type(value)
        kind = _kind(cls)
        if kind == "tensor":
            return self._on_tensor(value)
        if kind == "module":
            self.modules.append(value)
        elif kind == "generator":
            return _copy_generator(value)
        elif kind == "tuple" and len(value) <= _MOST_ITEMS:
            items = [self.copy(item) for item in value]
            if any(new is not old for new, old in zip(items, value)):
                return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        elif kind == "collection":
            self._done[id(value)] = new = copy.copy(value)
            if len(value) <= _MOST_ITEMS and not isinstance(value, set):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if (fresh := self.copy(item)) is not item:
                        new[key] = fresh
            return new
        elif kind == "array" and value.size <= _SMALL:
            return value.copy()
        elif kind == "object" and vars(value):  # an empty one may be a marker that is known by its identity
            new = SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
            self._done[id(value)] = new
            vars(new).update({name: self.copy(item) for name, item in vars(value).items()})
            return new
        return value


@lru_cache(maxsize=None)
def _kind(cls: Any) -> str:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    for kind, bases in (
        ("tensor", torch.Tensor),
        ("module", torch.nn.Module),
        ("tuple", tuple),
        ("collection", (dict, list, set, deque)),
        ("array", numpy.ndarray if numpy else ()),
        ("other", (enum.Enum, torch.optim.Optimizer, torch.utils.data.Dataset)),
    ):
        if issubclass(cls, bases):
            return kind
    if is_generator(cls):
        return "generator"
    if cls is SimpleNamespace or (cls.__module__, cls.__name__) == ("argparse", "Namespace"):
        return "object"
    is_plain = cls.__new__ is object.__new__ and cls.__dictoffset__ and not hasattr(cls, "__del__")
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_systems = cls.__module__ != "__main__" and (is_standard(file) or cls.__module__.startswith("torch."))
    return "object" if is_plain and not has_slots and not is_systems else "other"


def _copy_generator(generator: Any) -> Any:
    torch = sys.modules["torch"]
    if generator is getattr(sys.modules.get("random"), "_inst", None) or generator is torch.default_generator:
        return generator  # `Settings` rewinds these
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    return copy.deepcopy(generator)
