"""The remedy `cudnn_off`: turns cuDNN off, and keeps the script and its libraries from turning it on."""

from __future__ import annotations

from typing import Any

from ..core import Probe
from ..patching import pin


def install(torch: Any, probe: Probe) -> None:
    pin(torch._C, "_set_cudnn_enabled", False)
    # `cudnn.enabled = True` calls the setter that was there at import.
    vars(type(torch.backends.cudnn))["enabled"].setter = torch._C._set_cudnn_enabled
    if not torch.backends.cudnn.enabled:
        probe.applied("cudnn_off")
