"""What is particular to a framework, one file for each. All else reaches them through torch."""

from __future__ import annotations

from typing import Any

from ..state import Probe
from . import deepspeed, fsdp, fsdp2, lightning, transformers


def install(torch: Any, probe: Probe) -> None:
    for framework in (deepspeed, fsdp, fsdp2, lightning, transformers):
        framework.install(torch, probe)
