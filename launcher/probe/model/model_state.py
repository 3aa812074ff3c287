"""Checks the state that no optimizer updates for NaN: running statistics, an EMA, a teacher, buffers."""

from __future__ import annotations

import math
import sys
from collections import Counter
from typing import Any, Iterator, NamedTuple, Tuple

from . import reachable
from .tensors import is_freed, local, ranges
from .weights import Weights

_STATISTICS = ("running_mean", "running_var")
_MOST_ON_CPU = 2**20  # values read of one tensor; a frozen model may be huge, and a CPU is slow

COPY = "copy"  # a frozen parameter, or a member of a collection with the parameters' shapes
STATISTIC = "statistic"  # a running statistic of a layer in training; never infinite by design
BUFFER = "buffer"  # any other buffer; it may be a mask or a best score, so only NaN counts

_Key = Tuple[str, str]  # the function whose variable leads to it, and its name


class NonFiniteTensor(NamedTuple):
    """A tensor of the model's state that has stopped being finite."""

    name: str  # as the script would spell it
    kind: str
    is_certain: bool


class ModelState:
    """Remembers whether each tensor was finite when first seen, without keeping any of them alive.

    A tensor that was never finite is taken to be so by design.
    """

    def __init__(self, was_nonfinite: bool = False) -> None:
        # If the state comes from an unhealthy checkpoint, a NaN is damage even when first seen.
        self._was_nonfinite = was_nonfinite
        self._watched: dict[_Key, bool] = {}
        # For each buffer: the step of its first NaN, and its latest count.
        self._nans: dict[_Key, tuple[int, int]] = {}

    def find_nonfinite(self, weights: Weights, step: int) -> NonFiniteTensor | None:
        """A tensor that was finite and no longer is, if there is one."""
        found = {id(part): (key, kind, part) for key, kind, part in _parts(weights)}
        bad = []
        for part, low, high in ranges(part for _, _, part in found.values()):
            key, kind, _ = found[id(part)]
            is_nan = math.isnan(low)
            is_bad = is_nan or (kind != BUFFER and not (math.isfinite(low) and math.isfinite(high)))
            self._watched.setdefault(key, not is_bad or kind == STATISTIC or (is_nan and self._was_nonfinite))
            if kind == BUFFER and self._watched[key] and (is_bad or key in self._nans):
                self._count(key, int(part.isnan().sum()), step)
            if self._watched[key] and is_bad:
                bad.append(
                    NonFiniteTensor(key[1], kind, is_certain=kind != BUFFER or self._nans[key][0] < step)
                )
        return min(bad, key=lambda each: each.kind == BUFFER, default=None)

    def _count(self, key: _Key, nans: int, step: int) -> None:
        """Count a buffer's NaNs, and stop watching it if they become fewer.

        Damage stays or spreads. NaN that gives way to numbers only marks entries that were not yet set.
        """
        since, before = self._nans.get(key, (step, 0))
        self._nans[key], self._watched[key] = (since, nans), nans >= before


def _parts(weights: Weights) -> Iterator[tuple[_Key, str, Any]]:
    """The key, kind and readable part of each reachable tensor that no optimizer trains."""
    torch, trained = sys.modules["torch"], weights.parameters()
    training, shapes = set(map(id, trained)), Counter(tuple(parameter.shape) for parameter in trained)
    seen = set(training)
    for function, name, holder in reachable.holders():
        is_module = issubclass(type(holder), torch.nn.Module)
        found = _of_module(holder, training, weights.ever_trained) if is_module else _copies(holder, shapes)
        for suffix, kind, tensor in found:
            if id(tensor) not in seen and (part := _readable(tensor)) is not None:
                seen.add(id(tensor))
                yield (function, name + suffix), kind, part


def _of_module(root: Any, training: set[int], ever_trained: set[int]) -> Iterator[tuple[str, str, Any]]:
    modules = list(sys.modules["torch"].nn.Module.named_modules(root))
    own = {id(parameter) for _, module in modules for _, parameter in module._parameters.items()}
    is_training = not own.isdisjoint(training)
    if not is_training and not own.isdisjoint(ever_trained):  # the script has put it aside
        return
    for path, module in modules:
        prefix = f".{path}." if path else "."
        yield from ((prefix + name, COPY, tensor) for name, tensor in module._parameters.items())
        for name, tensor in module._buffers.items():
            if name in _STATISTICS:
                yield prefix + name, STATISTIC if is_training and module.training else COPY, tensor
            elif name not in getattr(module, "_non_persistent_buffers_set", ()):
                yield prefix + name, BUFFER, tensor


def _copies(holder: Any, shapes: Counter[tuple[int, ...]]) -> list[tuple[str, str, Any]]:
    """The tensors of a list or dictionary that has every shape of the trained parameters, as an EMA does."""
    tensor = sys.modules["torch"].Tensor
    members = [(key, item) for key, item in reachable.members_of(holder) if issubclass(type(item), tensor)]
    alike = [(key, item) for key, item in members if local(item) is not None and tuple(item.shape) in shapes]
    has_all = not shapes - Counter(tuple(item.shape) for _, item in alike)
    return [(key, COPY, item) for key, item in alike] if has_all else []


def _readable(tensor: Any) -> Any:
    part = None if tensor is None else local(tensor)
    if part is None or is_freed(part) or not part.is_floating_point():
        return None
    return part[:: -(-part.numel() // _MOST_ON_CPU)] if part.device.type == "cpu" and part.dim() else part
