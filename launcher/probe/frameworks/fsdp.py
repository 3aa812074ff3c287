"""Support for FSDP1: its mixed precision, its loss scaler, and dry steps.

Its optimizer holds this rank's shards, so steps and weights need nothing here.
"""

from __future__ import annotations

import dataclasses
import inspect
import weakref
from typing import Any

from ..core import Probe
from ..remedies.precision import rule_out_bf16, swaps_fp16

_TYPES = ("param_dtype", "reduce_dtype", "buffer_dtype")


def install(torch: Any, probe: Probe) -> None:
    modules: weakref.WeakSet[Any] = weakref.WeakSet()

    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        probe.replicas.are_shards = True
        with probe.guard("setting FSDP's precision"):
            call = inspect.signature(original).bind_partial(*args, **kwargs)
            if policy := call.arguments.get("mixed_precision"):
                call.arguments["mixed_precision"] = remedied(torch, probe, policy, _TYPES)
                args, kwargs = call.args, call.kwargs
        original(*args, **kwargs)
        modules.add(args[0])

    def reshard() -> None:
        """A root keeps its gathered weights until the backward pass, and would miss those of a landing."""
        for module in modules:
            handles = getattr(module, "_handles", None) or [getattr(module, "_handle", None)]
            for handle in filter(None, handles if module._is_root is not None else ()):  # None until it runs
                if handle.uses_sharded_strategy and not handle.needs_unshard():  # or torch 2.0 would assert
                    handle.reshard(True)
                    handle.post_reshard()

    def unscale(original: Any, scaler: Any, optimizer: Any, inverse: Any, found: Any, *args: Any) -> Any:
        """A dry step has no gradients to check, which the scaler of torch 2.0 takes for an error."""
        return original(scaler, optimizer, inverse, found, *args) or {found.device: found}

    probe.on("dry forward", reshard)

    probe.patch_method("torch.distributed.fsdp", "FullyShardedDataParallel", "__init__", construct)
    scaler = "torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler"
    probe.patch_method(*scaler, "scale", probe.steps.scale)
    if torch.__version__.startswith("2.0."):
        probe.patch_method(*scaler, "_unscale_grads_", unscale)


def remedied(torch: Any, probe: Probe, policy: Any, types: tuple[str, ...]) -> Any:
    """The mixed-precision policy to use, with other half types under the remedies `fp32` and `bf16`.

    Naming float32, rather than no type, also casts the inputs that the script has made half precision.
    """
    halves = [name for name in types if getattr(policy, name, None) in (torch.float16, torch.bfloat16)]
    if not halves:
        return policy
    probe.fact("half_precision")
    if probe.remedies.get("fp32"):
        probe.applied("fp32")
        return dataclasses.replace(policy, **dict.fromkeys(halves, torch.float32))
    narrow = [name for name in halves if getattr(policy, name) is torch.float16]
    if narrow and getattr(policy, "keep_low_precision_grads", False):
        rule_out_bf16(probe, "FSDP keeps its gradients in half precision, and no scaler can unscale bf16")
    if narrow and swaps_fp16(probe, "cuda" if torch.cuda.is_initialized() or _uses_nccl(torch) else "cpu"):
        return dataclasses.replace(policy, **dict.fromkeys(narrow, torch.bfloat16))
    return policy


def _uses_nccl(torch: Any) -> bool:
    return torch.distributed.is_initialized() and "nccl" in str(torch.distributed.get_backend())
