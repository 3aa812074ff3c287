"""Checks an optimizer's gradients, together with the ranks that hold their other shards."""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from typing import Any, Iterable

from .tensors import are_finite, is_freed, local


def gradients(parameters: Iterable[Any]) -> list[Any]:
    """This rank's part of each gradient, as a plain tensor that shares its memory."""
    every = (parameter.grad for parameter in parameters if parameter.grad is not None)
    parts = (local(each._values() if each.is_sparse else each) for each in every)
    return [part for part in parts if part is not None and not is_freed(part)]


def have_finite_values(tensors: list[Any]) -> bool:
    """Like `are_finite`, with far fewer kernels where the answer is yes. Only a norm may overflow."""
    torch, kinds = sys.modules["torch"], defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    with torch.autocast("cpu", enabled=False):  # under autocast, `stack` refuses the other half type
        norms = [torch.stack(torch._foreach_norm(some)) for some in kinds.values()]
    return are_finite(norms) or are_finite(tensors)


class Shards:
    """Reaches an agreement among the ranks over which some parameters are sharded.

    Replicas need none, as their gradients are the same. No other rank is asked: it may not be in this step.
    """

    def __init__(self) -> None:
        self._wrappers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # FSDP1's, numbered
        self._count = 0
        self._groups: weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]] = weakref.WeakKeyDictionary()

    def note_wrapper(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        """The advice around FSDP1's constructor."""
        original(wrapper, *args, **kwargs)
        self._wrappers[wrapper] = self._count = self._count + 1

    def agree(self, optimizer: Any, parameters: list[Any], flag: bool) -> bool:
        """Whether `flag` is set on any of those ranks. All of them must call this."""
        torch = sys.modules["torch"]
        if optimizer not in self._groups:
            self._groups[optimizer] = self._find(parameters)
        for group, device in self._groups[optimizer]:
            count = torch.full((1,), float(flag), dtype=torch.float32, device=device)
            torch.distributed.all_reduce(count, group=group)
            flag = bool(count)
        return flag

    def _find(self, parameters: list[Any]) -> list[tuple[Any, Any]]:
        """Each process group with a device that it can use, in the same order on every rank."""
        found, own = {}, set(map(id, parameters))
        meshes = {id(p.device_mesh): p.device_mesh for p in parameters if hasattr(p, "device_mesh")}
        for mesh in meshes.values():
            groups = mesh.get_all_groups() if hasattr(mesh, "get_all_groups") else mesh.get_dim_groups()
            found.update(dict.fromkeys(groups, mesh.device_type))
        for wrapper in sorted(self._wrappers, key=self._wrappers.__getitem__):
            if not own.isdisjoint(map(id, wrapper.parameters())):
                found[wrapper.process_group] = wrapper.compute_device
        return list(found.items())
