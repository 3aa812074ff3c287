"""Notices half precision, and replaces it under the remedies `bf16` and `fp32`.

A GradScaler stays on. Turned off, it would let an infinite gradient through, and save a state that
it refuses to load when it is on again.
"""

from __future__ import annotations

import sys
from typing import Any

from ..core import Probe
from ..patching import around

_fp16_devices: set[str] = set()  # the types of device for which the script has asked for fp16


def install(torch: Any, probe: Probe) -> None:
    halves = (torch.float16, torch.bfloat16)

    def autocast(original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if getattr(context, "_enabled", False) and getattr(context, "fast_dtype", None) in halves:
            probe.fact("half_precision")
            if probe.remedies.get("fp32") and "fp32" not in probe.unsupported:
                context._enabled = False
                probe.applied("fp32")
            elif context.fast_dtype is torch.float16 and swaps_fp16(probe, context.device):
                context.fast_dtype = torch.bfloat16

    def bypass_compile_cache() -> None:
        # The cache's key is the graph as the script wrote it, so it would return code of the old precision.
        config = getattr(getattr(torch, "_functorch", None), "config", None)
        is_changed = probe.remedies.get("fp32") or probe.remedies.get("bf16")
        if is_changed and config and hasattr(config, "enable_autograd_cache"):
            config.enable_autograd_cache = False

    # Every spelling of autocast is this class or a subclass.
    around(torch.autocast, "__init__", autocast)
    probe.on("compile", bypass_compile_cache)
    # A decorator's autocast is made at import, when the device cannot be asked yet.
    probe.on("update", lambda: _report_bf16(probe))
    probe.on("exception", lambda: _report_bf16(probe))


def swaps_fp16(probe: Probe, device: str) -> bool:
    """Note that the script asks for fp16 on this type of device. Returns whether bf16 is to replace it."""
    _fp16_devices.add(device)
    if not probe.remedies.get("bf16"):
        return False
    _report_bf16(probe)
    if "bf16" in probe.unsupported:
        return False
    probe.applied("bf16")
    return True


def has_swapped(probe: Probe) -> bool:
    return bool(_fp16_devices and probe.remedies.get("bf16")) and "bf16" not in probe.unsupported


def rule_out_bf16(probe: Probe, reason: str) -> None:
    probe.unsupported.setdefault("bf16", reason)
    if probe.remedies.get("bf16"):
        probe.unavailable("bf16", reason)


def _report_bf16(probe: Probe) -> None:
    if _fp16_devices and "bf16" not in probe.unsupported:
        answers = {_has_bf16(device) for device in _fp16_devices}
        if False in answers:
            rule_out_bf16(probe, "the device has no bf16 of its own")
        elif True in answers:
            probe.fact("bf16_possible")


def _has_bf16(device: str) -> bool | None:
    """None while asking would initialise CUDA, which a script may yet want to configure or to fork before."""
    if device != "cuda":
        return device == "cpu"
    cuda = sys.modules["torch"].cuda
    try:  # torch's own `is_bf16_supported` also counts an emulation, which is slow and lacks kernels
        return cuda.get_device_capability()[0] >= 8 if cuda.is_initialized() else None
    except RuntimeError:  # after a CUDA error, every later call raises it again
        return None
