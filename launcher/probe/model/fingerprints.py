"""Cheap checksums of a model in training, from a few of its values."""

from __future__ import annotations

import weakref
import zlib
from typing import Any, Iterable

from .tensors import is_freed, local

_TENSORS = 24  # reading each one waits for the device
_VALUES_PER_AXIS = {1: 64, 2: 8, 3: 4}

# By optimizer: its parameters, where a framework lends them to it only for the moment of an update.
swapped_in: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def checksum(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def values(array: Any) -> list[Any]:
    """A few of a plain tensor's, or of an array's: the two agree."""
    count = _VALUES_PER_AXIS.get(len(array.shape), 3)
    return list(
        array[tuple(slice(None, None, -(-size // count) or 1) for size in array.shape)].reshape(-1).tolist()
    )


def sample(array: Any) -> int:
    return checksum(values(array))


def groups(optimizer: Any) -> list[dict[str, Any]]:
    if swapped_in and optimizer in swapped_in:
        return [{**optimizer.param_groups[0], "params": swapped_in[optimizer]}]
    return optimizer.param_groups


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in groups(optimizer) for parameter in group["params"]]


def trained(optimizer: Any) -> list[Any]:
    """Master weights may lack `requires_grad`."""
    every = parameters(optimizer)
    return [parameter for parameter in every if parameter.requires_grad] or every


def chosen(optimizer: Any) -> list[Any]:
    """A few of the trained parameters, from all depths of the model."""
    every = trained(optimizer)
    return every[:: -(-len(every) // _TENSORS) or 1]


def state(optimizer: Any, owners: Iterable[Any]) -> list[Any]:
    entries = [getattr(optimizer, "state", {}).get(parameter) or {} for parameter in owners]
    return [entry[key] for entry in entries for key in sorted(entry, key=str) if hasattr(entry[key], "dim")]


def readable(tensors: Iterable[Any]) -> list[Any]:
    return [part for part in map(local, tensors) if part is not None and not is_freed(part)]


def fingerprint(optimizer: Any) -> list[int]:
    """Of its weights and of its state; 0 for what is not there."""
    owners = chosen(optimizer)
    parts = readable(owners), readable(state(optimizer, owners))
    return [checksum([sample(tensor) for tensor in part]) if part else 0 for part in parts]


def traits(optimizer: Any, arguments: list[str]) -> list[int]:
    """What tells one stage from another: the model's shapes, the settings and the first weights."""
    shapes = [tuple(parameter.shape) for parameter in parameters(optimizer)]
    defaults = getattr(optimizer, "defaults", {}).items()
    settings = [(key, value) for key, value in defaults if isinstance(value, (int, float, tuple))]
    return [
        checksum((type(optimizer).__name__, shapes)),
        checksum((settings, arguments)),
        fingerprint(optimizer)[0],
    ]
