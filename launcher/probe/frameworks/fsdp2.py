"""Support for FSDP2's mixed precision. Its parameters are DTensors, and each rank checks its own part."""

from __future__ import annotations

from typing import Any

from ..core import Probe
from ..patching import around
from .fsdp import full_precision

_TYPES = ("param_dtype", "reduce_dtype", "output_dtype")


def install(torch: Any, probe: Probe) -> None:
    def fully_shard(original: Any, *args: Any, **kwargs: Any) -> Any:
        if "mp_policy" in kwargs:
            with probe.guard("setting FSDP2's precision"):
                kwargs["mp_policy"] = full_precision(torch, probe, kwargs["mp_policy"], _TYPES)
        return original(*args, **kwargs)

    # Before torch 2.6 it was in the second module.
    for module in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
        probe.after_import(module, lambda found: around(found, "fully_shard", fully_shard))
