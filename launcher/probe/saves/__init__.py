"""Watches the trainer save and load, and keeps what it is about to destroy."""

from __future__ import annotations

from typing import Any

from ..core import Probe
from . import audit, serializers
from .recorder import Recorder


def install(torch: Any, probe: Probe) -> None:
    recorder = Recorder(probe)
    serializers.install(torch, recorder)
    audit.install(recorder)
