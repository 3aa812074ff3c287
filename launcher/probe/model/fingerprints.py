"""Cheap checksums of a model and its optimizer, computed from a few of their values."""

from __future__ import annotations

import weakref
import zlib
from typing import Any, Iterable

from .tensors import is_freed, local

_TENSORS = 24  # reading each one waits for the device
_VALUES_PER_AXIS = {1: 64, 2: 8, 3: 4}

# An optimizer's real parameters, where a framework swaps them in only during an update, as ZeRO-3 does.
swapped_in: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def checksum(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def values(array: Any) -> list[Any]:
    """A few evenly spaced values of a plain tensor or a numpy array. Both give the same ones."""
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
    """The parameters that require gradients; or all if none does, as with master weights."""
    every = parameters(optimizer)
    return [parameter for parameter in every if parameter.requires_grad] or every


def chosen(optimizer: Any) -> list[Any]:
    """A few of the trained parameters, from all depths of the model."""
    every = trained(optimizer)
    return every[:: -(-len(every) // _TENSORS) or 1]


def state(optimizer: Any, owners: Iterable[Any]) -> list[Any]:
    """The tensors of the optimizer's state for the parameters `owners`."""
    entries = [getattr(optimizer, "state", {}).get(parameter) or {} for parameter in owners]
    return [entry[key] for entry in entries for key in sorted(entry, key=str) if hasattr(entry[key], "dim")]


def readable(tensors: Iterable[Any]) -> list[Any]:
    """This rank's part of each tensor, leaving out the tensors whose values cannot be read."""
    return [part for part in map(local, tensors) if part is not None and not is_freed(part)]


def fingerprint(optimizer: Any) -> list[int]:
    """A checksum of the optimizer's weights and one of its state. Either is 0 if there is none."""
    owners = chosen(optimizer)
    parts = readable(owners), readable(state(optimizer, owners))
    return [checksum([sample(tensor) for tensor in part]) if part else 0 for part in parts]


def traits(optimizer: Any, arguments: list[str]) -> list[int]:
    """Checksums that tell one stage from another: of the model's shapes, the settings and the weights."""
    shapes = [tuple(parameter.shape) for parameter in parameters(optimizer)]
    defaults = getattr(optimizer, "defaults", {}).items()
    settings = [(key, value) for key, value in defaults if isinstance(value, (int, float, tuple))]
    return [
        checksum((type(optimizer).__name__, shapes)),
        checksum((settings, arguments)),
        fingerprint(optimizer)[0],
    ]
