"""The remedies that turn kernels off: `cudnn_off`, and `plain_attention` for torch's own attention.

Scripts and libraries set these switches themselves, so each is held in place as well as set.
"""

from __future__ import annotations

from typing import Any

from . import attention
from .patching import around
from .state import Probe

_ATTENTION_BACKENDS = {"flash": False, "mem_efficient": False, "cudnn": False, "math": True}


def install(torch: Any, probe: Probe) -> None:
    if probe.remedies.get("cudnn_off"):
        _hold(torch, "_set_cudnn_enabled", False)
        # `cudnn.enabled = True` calls the setter that was there at import.
        vars(type(torch.backends.cudnn))["enabled"].setter = torch._C._set_cudnn_enabled
        if not torch.backends.cudnn.enabled:
            probe.applied("cudnn_off")
    if probe.remedies.get("plain_attention"):
        for backend, enabled in _ATTENTION_BACKENDS.items():
            _hold(torch, f"_set_sdp_use_{backend}", enabled)
        if not getattr(torch.backends.cuda, "flash_sdp_enabled", lambda: True)():
            probe.applied("plain_attention")
        attention.install(probe)


def _hold(torch: Any, setter: str, value: bool) -> None:
    if around(torch._C, setter, lambda original, _wanted: original(value)):
        getattr(torch._C, setter)(value)
