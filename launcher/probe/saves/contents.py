"""Tells whether an object that is being saved is training state, by comparing it with the live model."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from types import ModuleType
from typing import Any, Iterable

from ...checkpoints.journal import OTHER_WEIGHTS, Holds
from ..model import fingerprints

# A longer list is data, and not worth the time.
_MOST_ITEMS = 1000
_MOST_OBJECTS = 100_000


class Contents:
    """The tensors and arrays in an object."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[Any] = []
        self.by_shape: dict[tuple[int, ...], list[Any]] = defaultdict(list)
        self.has_model = self.has_optimizer = False
        torch, array = sys.modules["torch"], getattr(sys.modules.get("numpy"), "ndarray", ())
        queue: deque[Any] = deque([root])
        seen: set[int] = set()
        while queue and len(seen) < _MOST_OBJECTS:
            value = queue.popleft()
            if id(value) in seen or isinstance(value, (str, bytes, int, float, type, ModuleType)):
                continue
            seen.add(id(value))
            if isinstance(value, torch.Tensor):
                for part in fingerprints.readable([value]):
                    self.tensors.append(part)
                    self.by_shape[tuple(part.shape)].append(part)
            elif isinstance(value, array):
                self.by_shape[value.shape].append(value)
            elif isinstance(value, (list, tuple)):
                queue.extend(value if len(value) <= _MOST_ITEMS else ())
            elif isinstance(value, dict):
                self.has_optimizer |= "param_groups" in value and "state" in value
                self.has_model |= "_metadata" in getattr(value, "__dict__", ()) or "_parameters" in value
                queue.extend(dict.values(value) if len(value) <= _MOST_OBJECTS else ())
            elif isinstance(fields := getattr(value, "__dict__", None), dict):
                queue.append(fields)

    def share(self, live: list[Any]) -> float:
        """The fraction of the `live` tensors that it holds; `OTHER_WEIGHTS` if it has only their shapes."""
        shapes = [tuple(tensor.shape) for tensor in live]
        samples = {
            shape: set(map(fingerprints.sample, self.by_shape.get(shape, ()))) for shape in set(shapes)
        }
        found = sum(bool(samples[s]) and fingerprints.sample(t) in samples[s] for s, t in zip(shapes, live))
        return found / len(live) if found else OTHER_WEIGHTS * (len(live) > 1 and all(samples.values()))

    def copies(self, weights: list[Any], others: list[Any]) -> list[Any]:
        """Its tensors that are shaped like `weights`, and are neither those nor `others`."""
        shapes = {tuple(tensor.shape) for tensor in weights if tensor.dim()}
        live = {tensor.data_ptr() for tensor in (*weights, *others)}
        return [each for each in self.tensors if tuple(each.shape) in shapes and each.data_ptr() not in live]

    def holds(self, optimizers: Iterable[Any]) -> Holds | None:
        """The training state that it holds; None if it is something else, such as a cache of features."""
        weights, state = [], []
        for optimizer in list(optimizers) if self.by_shape else ():
            owners = fingerprints.chosen(optimizer)
            weights += fingerprints.readable(owners)
            state += [
                part for part in fingerprints.readable(fingerprints.state(optimizer, owners)) if part.dim()
            ]
        share = self.share(weights)
        has_optimizer = self.has_optimizer or self.share(state) > 0.5
        if share <= OTHER_WEIGHTS:  # an optimizer's state has the weights' shapes too
            share = OTHER_WEIGHTS * (self.has_model or (share > 0 and not has_optimizer))
        return Holds(share, has_optimizer) if share or has_optimizer else None
