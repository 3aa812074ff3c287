"""Notes the CSV files that the script writes, and what each held before."""

from __future__ import annotations

import os
from contextlib import suppress

from ...shared import metric_files
from ...shared.metric_files import MetricFile
from ..core import Probe

_MOST = 200  # a script that writes more is writing data
_noted: set[str] = set()


def note(probe: Probe, path: str) -> None:
    """Called just before the file is opened for writing."""
    if path not in _noted and len(_noted) < _MOST:
        _noted.add(path)
        with probe.muting(), suppress(OSError):
            size = os.path.getsize(path) if os.path.isfile(path) else 0
            metric_files.add(probe.folder, MetricFile(path, size, size and metric_files.checksum(path, size)))
