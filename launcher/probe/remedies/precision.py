"""Notices half precision, and turns it off under the remedy `fp32`.

A GradScaler stays on. Turned off, it would let an infinite gradient through, and save a state that
it refuses to load when it is on again.
"""

from __future__ import annotations

from typing import Any

from ..core import Probe
from ..patching import around


def install(torch: Any, probe: Probe) -> None:
    halves = (torch.float16, torch.bfloat16)

    def autocast(original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if getattr(context, "_enabled", False) and getattr(context, "fast_dtype", None) in halves:
            probe.fact("half_precision")
            if probe.remedies.get("fp32") and "fp32" not in probe.unsupported:
                context._enabled = False
                probe.applied("fp32")

    def bypass_compile_cache() -> None:
        # The cache's key is the graph as the script wrote it, so it would return half-precision code.
        config = getattr(getattr(torch, "_functorch", None), "config", None)
        if probe.remedies.get("fp32") and config and hasattr(config, "enable_autograd_cache"):
            config.enable_autograd_cache = False

    # Every spelling of autocast is this class or a subclass.
    around(torch.autocast, "__init__", autocast)
    probe.on("compile", bypass_compile_cache)
