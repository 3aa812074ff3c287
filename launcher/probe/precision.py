"""Notices half precision, and turns it off under the remedy `fp32`.

A GradScaler stays on. Turned off, it would let an infinite gradient through, and save a state that
it refuses to load when it is on again.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from .patching import around
from .state import Probe


def install(torch: Any, probe: Probe) -> None:
    halves = (torch.float16, torch.bfloat16)

    def autocast(original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if getattr(context, "_enabled", False) and getattr(context, "fast_dtype", None) in halves:
            probe.fact("half_precision")
            if probe.remedies.get("fp32") and "fp32" not in probe.unable:
                context._enabled = False
                probe.applied("fp32")

    def set_elsewhere(reason: str) -> None:
        probe.fact("half_precision")
        probe.unable["fp32"] = reason

    def fsdp_policy(original: Any, policy: Any, *args: Any, **kwargs: Any) -> None:
        original(policy, *args, **kwargs)
        if getattr(policy, "param_dtype", None) in halves:
            set_elsewhere("FSDP's mixed-precision policy sets the precision")

    def fully_shard(original: Any, *args: Any, **kwargs: Any) -> Any:
        policy = kwargs.get("mp_policy")
        if getattr(policy, "param_dtype", None) in halves:
            with probe.guard("setting FSDP2's precision"):
                if probe.remedies.get("fp32"):
                    types = {"param_dtype": torch.float32, "reduce_dtype": None, "output_dtype": None}
                    kwargs["mp_policy"] = dataclasses.replace(kwargs["mp_policy"], **types)
                    probe.applied("fp32")
                probe.unable.pop("fp32", None)
        return original(*args, **kwargs)

    def deepspeed_engine(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        with probe.guard("asking DeepSpeed for its precision"):
            if engine.fp16_enabled() or engine.bfloat16_enabled():
                set_elsewhere("DeepSpeed's own configuration sets the precision")

    def bypass_compile_cache() -> None:
        # Its key is the graph as the script wrote it, so it would hand back half-precision code.
        config = getattr(getattr(torch, "_functorch", None), "config", None)
        if probe.remedies.get("fp32") and config and hasattr(config, "enable_autograd_cache"):
            config.enable_autograd_cache = False

    def after_making(module: str, cls: str, advice: Any) -> None:
        probe.after_import(module, lambda found: around(getattr(found, cls, None), "__init__", advice))

    # Every spelling of autocast is this class or a subclass.
    around(torch.autocast, "__init__", autocast)
    after_making("torch.distributed.fsdp", "MixedPrecision", fsdp_policy)
    after_making("torch.distributed.fsdp", "MixedPrecisionPolicy", fsdp_policy)
    after_making("torch.distributed._composable.fsdp", "MixedPrecisionPolicy", fsdp_policy)  # 2.3 to 2.5
    probe.after_import("torch.distributed.fsdp", lambda fsdp: around(fsdp, "fully_shard", fully_shard))
    after_making("deepspeed.runtime.engine", "DeepSpeedEngine", deepspeed_engine)
    probe.on("compile", bypass_compile_cache)
