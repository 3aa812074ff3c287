"""When a rank runs out of device memory, reports whether it was evaluating, and which remedies cannot help.

Nothing is watched before that: the exception's frames still hold the models.
"""

from __future__ import annotations

import re
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core import Probe

_OUT_OF_MEMORY = "out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED|NVML_SUCCESS == r"


def install(torch: Any, probe: Probe) -> None:
    def on_exception() -> None:
        error = probe.error
        for _ in range(8):  # a framework may have wrapped it
            if error is None:
                return
            if re.search(_OUT_OF_MEMORY, f"{type(error).__name__}: {error}"):
                return import_module(".out_of_memory", __package__).report(probe, error)
            error = error.__cause__ or error.__context__

    probe.on("exception", on_exception)
