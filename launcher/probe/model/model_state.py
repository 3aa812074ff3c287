"""The state of a model that no optimizer updates: running statistics, an EMA, a teacher, buffers."""

from __future__ import annotations

import math
import sys
from collections import Counter
from typing import Any, Iterator, NamedTuple, Tuple

from . import reachable
from .tensors import is_freed, local, ranges
from .weights import Weights

_STATISTICS = ("running_mean", "running_var")
_MOST_ON_CPU = 2**20  # values of one tensor. A frozen model may be huge, and there each costs time.

COPY = "copy"  # of weights: a frozen parameter, or one of a collection with the parameters' shapes
STATISTIC = "statistic"  # of a normalisation layer in training, which is never infinite by design
BUFFER = "buffer"  # any other. It may be a mask or a best-so-far, so only NaN counts.

_Key = Tuple[str, str]  # the function whose variable leads to it, and its name


class NonFiniteTensor(NamedTuple):
    name: str  # as the script would spell it
    kind: str
    is_certain: bool


class ModelState:
    """Remembers of each tensor whether it was finite at first sight. It holds on to none of them."""

    def __init__(self, was_nonfinite: bool = False) -> None:
        self._was_nonfinite = (
            was_nonfinite  # in the checkpoint that it came from, so first sight excuses nothing
        )
        self._watched: dict[_Key, bool] = {}
        self._nans: dict[_Key, tuple[int, int]] = {}  # of a buffer: since which step, and how many last

    def find_nonfinite(self, weights: Weights, step: int) -> NonFiniteTensor | None:
        """One that was finite, and is not."""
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
        """Damage stays or spreads. NaN that gives way to numbers again only marks what is unset."""
        since, before = self._nans.get(key, (step, 0))
        self._nans[key], self._watched[key] = (since, nans), nans >= before


def _parts(weights: Weights) -> Iterator[tuple[_Key, str, Any]]:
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
