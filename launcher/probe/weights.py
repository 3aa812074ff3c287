"""The parameters that are being trained, and whether they are finite."""

from __future__ import annotations

import math
import sys
import weakref
from contextlib import suppress
from typing import Any, Iterable, Iterator

# On these, reading a value compiles a graph, or there are no values.
_UNREADABLE = ("meta", "xla", "lazy")


class Weights:
    """Holds an optimizer's parameters for exactly as long as the optimizer does."""

    def __init__(self) -> None:
        self._groups: dict[int, list[dict[str, Any]]] = {}
        self._unbounded: dict[int, set[int]] = {}
        self._departed: bool | None = None

    def track(self, optimizer: Any) -> None:
        """Called before each update."""
        self._departed = None
        key = id(optimizer)
        new = key not in self._groups
        self._groups[key] = optimizer.param_groups  # load_state_dict replaces the list
        if new:
            weakref.finalize(optimizer, self._depart, key).atexit = False
            # What holds infinities before any update does so by design: a CRF's forbidden moves, say.
            ranges = _ranges(self._trainable(key))
            self._unbounded[key] = {id(p) for p, low, high in ranges if math.isinf(low) or math.isinf(high)}

    def groups(self) -> list[dict[str, Any]]:
        return [group for groups in list(self._groups.values()) for group in groups]

    def parameters(self) -> Iterator[Any]:
        for key in list(self._groups):
            yield from self._trainable(key)

    def finite(self) -> bool | None:
        """Of the live parameters; None when there is nothing that can be read."""
        return _all([self._judge(key) for key in list(self._groups)])

    def ended_finite(self) -> bool | None:
        """As `finite`, or else of the model that went last: `main` has returned by the time we ask."""
        live = self.finite()
        return self._departed if live is None else live

    def forget(self) -> None:
        self._groups.clear()
        self._departed = None

    def _trainable(self, key: int) -> list[Any]:
        return [p for group in self._groups.get(key, ()) for p in group["params"] if p.requires_grad]

    def _judge(self, key: int) -> bool | None:
        unbounded = self._unbounded.get(key, ())
        return _all(
            [
                not math.isnan(low) if id(p) in unbounded else math.isfinite(low) and math.isfinite(high)
                for p, low, high in _ranges(self._trainable(key))
            ]
        )

    def _depart(self, key: int) -> None:
        # The garbage collector calls this at any time, also after the device has failed.
        with suppress(Exception):
            if not capturing():
                self._departed = _all([self._departed, self._judge(key)])
        self._groups.pop(key, None)
        self._unbounded.pop(key, None)


def are_finite(tensors: Iterable[Any], allow_inf: bool = False) -> bool:
    ends = (end for _, *both in _ranges(tensors) for end in both)
    return not any(map(math.isnan, ends)) if allow_inf else all(map(math.isfinite, ends))


def _all(verdicts: list[bool | None]) -> bool | None:
    known = [verdict for verdict in verdicts if verdict is not None]
    return all(known) if known else None


def capturing() -> bool:
    """Reading a value while a CUDA graph is being captured would spoil the capture."""
    cuda = sys.modules["torch"].cuda
    return cuda.is_initialized() and getattr(cuda, "is_current_stream_capturing", bool)()


def local(tensor: Any) -> Any:
    """This rank's part of a tensor as a plain one, so that no use of it is a collective; or None."""
    torch = sys.modules["torch"]
    if type(tensor).__name__.startswith("Uninitialized"):  # of a lazy module
        return None
    if hasattr(type(tensor), "local_shards"):  # a ShardedTensor, in FSDP1's state dicts
        return next((local(shard.tensor) for shard in tensor.local_shards()), None)
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        tensor = getattr(tensor, "_local_tensor", tensor).detach()
    if type(tensor) is not torch.Tensor:
        if type(tensor).__dict__.get("__torch_dispatch__"):  # fake, quantised or the like
            return None
        tensor = tensor.as_subclass(torch.Tensor)
    readable = tensor.device.type not in _UNREADABLE and tensor.layout is torch.strided
    return (
        tensor
        if readable and tensor.numel() and not (tensor.is_quantized or getattr(tensor, "is_nested", False))
        else None
    )


def storage(tensor: Any) -> Any:
    return getattr(tensor, "untyped_storage", tensor.storage)()


def is_freed(tensor: Any) -> bool:
    """FSDP frees the storage of a parameter and leaves its shape."""
    return not storage(tensor).size()


def _ranges(parameters: Iterable[Any]) -> Iterator[tuple[Any, float, float]]:
    """Each one's least and greatest value. Unlike a norm these cannot overflow, and both show a NaN."""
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
        with torch.autocast("cpu", enabled=False):  # where `stack` refuses the other half type
            values = torch.stack(bounds).tolist()
        yield from zip(owners, values[0::2], values[1::2])
