"""Reports which of the NaN watch, the learning-rate cut and fp32 work for this trainer.

The report is made at the first step, so that the user does not learn of a gap only when training fails.
"""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..shared.events import Abilities
from ..shared.variables import CHECK_VARIABLE

if TYPE_CHECKING:
    from .core import Probe

_NAMES = ("nan_watch", "lr_scale", "fp32")


def install(torch: Any, probe: Probe) -> None:
    # Before 2.1 the CUDA allocator refuses `expandable_segments`.
    if torch.__version__.startswith(("1.", "2.0.")):
        probe.on("claim", lambda: probe.fact("old_allocator"))


def report(probe: Probe) -> None:
    unsupported = dict(probe.unsupported)
    if probe.weights_finite() is None:
        unsupported["nan_watch"] = "the optimizer's parameters cannot be read"
    if all(group.get("lr") is None for group in probe.weights.groups()):
        unsupported["lr_scale"] = "the optimizer has no learning rate"
    types = {str(parameter.dtype) for parameter in probe.weights.parameters()}
    if types & {"torch.float16", "torch.bfloat16"}:
        probe.fact("half_precision")
        unsupported.setdefault("fp32", "the model itself is cast to half precision")
    if "torch.float16" in types:
        unsupported.setdefault("bf16", "the model itself is cast to fp16")
    if CHECK_VARIABLE in os.environ:
        with probe.guard("taking part in the check"):
            import_module(".rehearsal.cues", __package__).Cues(probe)
            unsupported.update(import_module(".rehearsal.survey", __package__).report(probe))
    probe.emit(
        Abilities(available=[name for name in _NAMES if name not in unsupported], unavailable=unsupported)
    )
    for name, reason in unsupported.items():
        if name in probe.remedies:
            probe.unavailable(name, reason)
