"""Reads tensors of any kind without side effects: no collective, no graph, no random number."""

from __future__ import annotations

import math
import os
import sys
from typing import Any, Iterable, Iterator

# On these devices, reading a value compiles a graph, or there are no values.
_UNREADABLE = ("meta", "xla", "lazy")


_inherited: list[Any] = []


class _Transfer:
    """A copy into pinned memory, and the CUDA event that marks its arrival."""

    def __init__(self, tensor: Any) -> None:
        cuda = sys.modules["torch"].cuda
        self._pid = os.getpid()
        self.copy = tensor.to("cpu", non_blocking=True)
        self.arrived = cuda.Event()
        self.arrived.record(cuda.current_stream(tensor.device))

    def __del__(self, getpid: Any = os.getpid, keep: Any = _inherited.append) -> None:
        # Freeing either one calls CUDA, which aborts a forked process such as a loader's worker.
        if getpid() != self._pid:
            keep(self)


class Reading:
    """A scalar being copied from the device. Unlike `item()`, it does not wait for the queued work."""

    def __init__(self, tensor: Any) -> None:
        self._transfer = _Transfer(tensor) if tensor.is_cuda else None
        # The script may change its tensor in place.
        self._copy = self._transfer.copy if self._transfer else tensor.clone()

    def is_ready(self) -> bool:
        return self._transfer is None or self._transfer.arrived.query()

    def value(self) -> float:
        if self._transfer and not self._transfer.arrived.query():
            self._transfer.arrived.synchronize()
        return self._copy.item().real


def are_finite(tensors: Iterable[Any], allow_inf: bool = False) -> bool:
    ends = (end for _, *both in ranges(tensors) for end in both)
    return not any(map(math.isnan, ends)) if allow_inf else all(map(math.isfinite, ends))


def capturing() -> bool:
    """Whether a CUDA graph is being captured. Reading a value then would break the capture."""
    cuda = sys.modules["torch"].cuda
    return cuda.is_initialized() and getattr(cuda, "is_current_stream_capturing", bool)()


def local(tensor: Any) -> Any:
    """This rank's part of a tensor, or None if it cannot be read.

    The result is a plain tensor, so that no use of it is a collective.
    """
    torch = sys.modules["torch"]
    if type(tensor).__name__.startswith("Uninitialized"):  # a parameter of a lazy module
        return None
    if hasattr(type(tensor), "local_shards"):  # a ShardedTensor, in FSDP1's state dicts
        return next((local(shard.tensor) for shard in tensor.local_shards()), None)
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        tensor = getattr(tensor, "_local_tensor", tensor).detach()
    if type(tensor) is not torch.Tensor:
        if type(tensor).__dict__.get("__torch_dispatch__"):  # fake, quantised or the like
            return None
        tensor = tensor.as_subclass(torch.Tensor)
    # The flags come first: this runs at every step, and `device.type` is slower than copying the loss.
    has_values = tensor.is_cuda or getattr(tensor, "is_cpu", False) or tensor.device.type not in _UNREADABLE
    readable = has_values and tensor.layout is torch.strided
    return (
        tensor
        if readable and tensor.numel() and not (tensor.is_quantized or getattr(tensor, "is_nested", False))
        else None
    )


def storage(tensor: Any) -> Any:
    return getattr(tensor, "untyped_storage", tensor.storage)()


def is_freed(tensor: Any) -> bool:
    """Whether the tensor has no storage. FSDP frees a parameter's storage and leaves its shape."""
    return not storage(tensor).size()


def ranges(parameters: Iterable[Any]) -> Iterator[tuple[Any, float, float]]:
    """Yield each tensor with its minimum and maximum. Both show a NaN, and unlike a norm cannot overflow."""
    torch = sys.modules["torch"]
    kinds: dict[Any, tuple[list[Any], list[Any]]] = {}
    for parameter in parameters:
        tensor = local(parameter)
        if tensor is None or is_freed(tensor):
            continue
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if tensor.element_size() > 1:  # there is no min or max for 8-bit floats
            owners, bounds = kinds.setdefault((tensor.device, tensor.dtype), ([], []))
            owners.append(parameter)
            bounds.extend(tensor.aminmax() if hasattr(tensor, "aminmax") else (tensor.min(), tensor.max()))
    for owners, bounds in kinds.values():
        with torch.autocast("cpu", enabled=False):  # under autocast, `stack` refuses the other half type
            values = torch.stack(bounds).tolist()
        yield from zip(owners, values[0::2], values[1::2])


def weak_storage(tensor: Any) -> Any:
    """A weak reference to a tensor's storage. One to the tensor would keep `Module.to` from swapping it."""
    return sys.modules["torch.multiprocessing.reductions"].StorageWeakRef(storage(tensor))
