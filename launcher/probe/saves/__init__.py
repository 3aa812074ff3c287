"""Records the trainer's saves and loads, and keeps the checkpoints that it is about to overwrite or delete.

`serializers` patches calls such as `torch.save`, and `audit` sees every other file operation. Both report to
the `Recorder`, which groups files by `Pause` and writes the checkpoint journal. `contents` tells what a saved
object holds, and `keeping` preserves the older files.
"""

from __future__ import annotations

from typing import Any

from ..core import Probe
from . import audit, serializers
from .recorder import Recorder


def install(torch: Any, probe: Probe) -> None:
    recorder = Recorder(probe)
    serializers.install(torch, recorder)
    audit.install(recorder)
