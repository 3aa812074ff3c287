"""FSDP2. Its parameters are DTensors, of which each rank judges its own part."""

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

    for module in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):  # its home before 2.6
        probe.after_import(module, lambda found: around(found, "fully_shard", fully_shard))
