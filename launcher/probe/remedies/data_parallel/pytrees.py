"""Walks a model's nested arguments and outputs, and fingerprints them for comparison between ranks."""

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
    """A summary of a tree: its shapes and plain values, and a few sums over each tensor."""

    outline: list[Any]
    sums: list[float]


def tree_map(change: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `change` applied to each leaf."""
    if isinstance(tree, (list, tuple)):
        items = [tree_map(change, item) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    if isinstance(tree, MutableMapping):
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = tree_map(change, item)
        return result
    if dataclasses.is_dataclass(type(tree)):
        result = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(result, field.name, tree_map(change, getattr(tree, field.name)))
        return result
    return change(tree)


def tree_leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    tree_map(note, tree)
    return found


def value_of(leaf: Any) -> str | None:
    """What a leaf other than a tensor holds, as text; None for an object that we cannot see into."""
    if isinstance(leaf, PLAIN):
        return repr(leaf)
    if type(leaf).__module__ == "numpy" and hasattr(leaf, "tobytes") and not leaf.dtype.hasobject:
        return f"array {leaf.shape} {zlib.crc32(leaf.tobytes())}"
    return None


@torch.no_grad()
def fingerprint(tree: Any) -> Fingerprint:
    result = Fingerprint([], [])
    for leaf in tree_leaves(tree):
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
