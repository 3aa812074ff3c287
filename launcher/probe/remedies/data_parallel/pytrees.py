"""A model's nested arguments and results: walking them, and summing them up for comparison."""

from __future__ import annotations

import copy
import dataclasses
import enum
import numbers
import zlib
from collections.abc import MutableMapping
from typing import Any, Callable, NamedTuple

import torch

PLAIN = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)
SAMPLES = 4096


class Fingerprint(NamedTuple):
    outline: list[Any]
    sums: list[float]


def mapped(change: Callable[[Any], Any], nest: Any) -> Any:
    """A copy of `nest` with each leaf changed."""
    if isinstance(nest, (list, tuple)):
        items = [mapped(change, item) for item in nest]
        return getattr(type(nest), "_make", type(nest))(items)
    if isinstance(nest, MutableMapping):
        result = copy.copy(nest)
        for key, item in nest.items():
            result[key] = mapped(change, item)
        return result
    if dataclasses.is_dataclass(type(nest)):
        result = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(result, field.name, mapped(change, getattr(nest, field.name)))
        return result
    return change(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, nest)
    return found


def value_of(leaf: Any) -> str | None:
    """What a leaf other than a tensor holds, as text; None for an object that we cannot see into."""
    if isinstance(leaf, PLAIN):
        return repr(leaf)
    if type(leaf).__module__ == "numpy" and hasattr(leaf, "tobytes") and not leaf.dtype.hasobject:
        return f"array {leaf.shape} {zlib.crc32(leaf.tobytes())}"
    return None


@torch.no_grad()
def fingerprint(nest: Any) -> Fingerprint:
    result = Fingerprint([], [])
    for leaf in leaves(nest):
        if not isinstance(leaf, torch.Tensor):
            result.outline.append(value_of(leaf))
            continue
        result.outline.append((tuple(leaf.shape), str(leaf.dtype)))
        flat = (leaf.coalesce().values() if leaf.is_sparse else leaf).reshape(-1)
        flat = flat if flat.is_complex() else flat.float()
        # The total notices a change anywhere; the weighted samples notice a shuffle, a flip or a sign.
        samples = flat[:: (len(flat) // SAMPLES) | 1].real.double()
        weights = torch.arange(len(samples), device=flat.device).double().sin() + 1
        sums = [flat.abs().sum(), samples.clamp(min=0) @ weights, samples.clamp(max=0) @ weights]
        result.sums.extend(float(total) for total in sums)
    return result
