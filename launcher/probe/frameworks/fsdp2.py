"""Support for FSDP2: its mixed precision, and dry steps. Each rank checks its own part of its DTensors."""

from __future__ import annotations

import weakref
from typing import Any

from ..core import Probe
from ..patching import around
from .fsdp import remedied

_TYPES = ("param_dtype", "reduce_dtype", "output_dtype")


def install(torch: Any, probe: Probe) -> None:
    modules: weakref.WeakSet[Any] = weakref.WeakSet()

    def fully_shard(original: Any, *args: Any, **kwargs: Any) -> Any:
        if "mp_policy" in kwargs:
            with probe.guard("setting FSDP2's precision"):
                kwargs["mp_policy"] = remedied(torch, probe, kwargs["mp_policy"], _TYPES)
        sharded = original(*args, **kwargs)
        modules.update(sharded if isinstance(sharded, list) else filter(is_sharded, [sharded]))
        return sharded

    def is_sharded(module: Any) -> bool:
        return hasattr(module, "reshard")

    def reshard() -> None:
        """A root keeps its gathered weights until the backward pass, and would miss those of a landing."""
        for module in modules:
            module.reshard()

    probe.on("dry forward", reshard)
    # Before torch 2.6 it was in the second module.
    for module in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
        probe.after_import(module, lambda found: around(found, "fully_shard", fully_shard))
