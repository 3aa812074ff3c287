"""Keeps a copy of the running statistics of BatchNorm and its kin, which a forward pass alone can ruin."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any

from ..patching import around
from .tensors import are_finite, local


class RunningStatistics:
    """The last finite mean and variance of every normalisation layer in the process."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._kept: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        for method in ("__init__", "__setstate__", "_load_from_state_dict"):
            around(torch.nn.modules.batchnorm._NormBase, method, self._note)

    def _note(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Copy a layer's statistics when it is made or loaded, as the very next batch may be bad."""
        result = original(layer, *args, **kwargs)
        self._kept[layer] = [part.clone() for part in _parts(layer)]
        return result

    def keep(self) -> bool:
        """Copy the statistics of the layers in training. False if some are not finite, and were left out."""
        kinds: dict[Any, list[tuple[Any, list[Any]]]] = defaultdict(list)
        for layer in list(self._kept):
            if layer.training and (parts := _parts(layer)):
                kinds[parts[0].device, parts[0].dtype].append((layer, parts))
        is_sound = True
        for layers in kinds.values():
            every = [part for _, parts in layers for part in parts]
            with self._torch.autocast("cpu", enabled=False):  # under autocast, `cat` refuses a half type
                flat = self._torch.cat(every)
            copies, is_finite = flat.split([len(part) for part in every]), are_finite([flat])
            is_sound &= is_finite
            for (layer, _), *own in zip(layers, copies[0::2], copies[1::2]):
                if is_finite or are_finite(own):
                    self._kept[layer] = own
        return is_sound

    def restore(self) -> None:
        """Put the copy back into each layer whose statistics are not finite."""
        for layer, copies in list(self._kept.items()):
            if not are_finite(parts := _parts(layer)):
                for part, copy in zip(parts, copies):
                    part.data.copy_(copy)  # `data`, as a graph that is yet to run backward may hold it


def _parts(layer: Any) -> list[Any]:
    buffers = [layer._buffers.get(name) for name in ("running_mean", "running_var")]
    parts = [None if buffer is None else local(buffer) for buffer in buffers]
    return [] if any(part is None or part.dim() != 1 for part in parts) else parts
