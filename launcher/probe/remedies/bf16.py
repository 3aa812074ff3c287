"""The remedy `bf16`: helps a script that was written for fp16 to get along with bf16.

The change of type itself is made in `precision`, and in the files of the frameworks that set their own.
"""

from __future__ import annotations

from typing import Any

from ..core import Probe
from ..patching import around
from .precision import has_swapped


def install(torch: Any, probe: Probe) -> None:
    def to_numpy(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        # NumPy has no bf16. The script would have got fp16, which cannot hold the range that we are after.
        return original(tensor.float() if tensor.dtype is torch.bfloat16 else tensor, *args, **kwargs)

    def on_exception() -> None:
        # Any error may be ours, such as a kernel or an assertion that insists on fp16. fp32 will tell.
        if isinstance(probe.error, Exception) and has_swapped(probe):
            probe.fact("under_bf16")

    around(torch.Tensor, "numpy", to_numpy)  # `np.asarray(tensor)` calls it too
    probe.on("exception", on_exception)
