"""The remedy `trust_own_checkpoints`: a file that `weights_only` refuses is loaded if this run wrote it.

`saves.serializers` calls it from its patch of `torch.load`.
"""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any

from ...checkpoints.catalog import Catalog
from ...checkpoints.ownership import REFUSAL, is_own_checkpoint

if TYPE_CHECKING:
    from ..core import Probe
    from ..saves.recorder import Recorder

NAME = "trust_own_checkpoints"
_PATIENCE = 5.0  # seconds for the rank that has just written a file to record that it is complete


def install(torch: Any, probe: Probe) -> None:
    """Nothing is patched: `load` stands in for `torch.load` while the remedy is in force."""


def load(recorder: Recorder, name: Any, source: Any, original: Any, args: Any, kwargs: Any) -> Any:
    """`source` is the path or the open file that is loaded, and `name` its name."""
    start = source.tell() if hasattr(source, "tell") else None
    try:
        return original(*args, **kwargs)
    except Exception as error:
        if REFUSAL not in str(error) or not _is_own(recorder, os.path.realpath(name), source):
            raise
    if start is not None:
        source.seek(start)
    result = original(*args, **{**kwargs, "weights_only": False})
    recorder.probe.applied(NAME)
    return result


def _is_own(recorder: Recorder, path: str, source: Any) -> bool:
    with recorder.working("finding out whose checkpoint it is"):
        if hasattr(source, "fileno") and not os.path.samestat(os.fstat(source.fileno()), os.stat(path)):
            return False
        recorder.seal_if_open(path)
        catalog, deadline = Catalog(recorder.stages.kept), time.monotonic() + _PATIENCE
        while (
            any(each.writers for each in catalog.versions.get(path, ())[-1:]) and time.monotonic() < deadline
        ):
            time.sleep(0.1)
            catalog.refresh()
        return is_own_checkpoint(catalog, path)
    return False
