"""Notes which checkpoint the trainer starts from, and takes the step count over from it."""

from __future__ import annotations

import os
import time
from functools import partial
from typing import Any

from ...checkpoints import names
from ...checkpoints.contents import Contents
from ...checkpoints.versions import ORIGIN, Stamp, Version
from ..patching import around_everywhere
from .recorder import Recorder


def install(torch: Any, recorder: Recorder) -> None:
    load = partial(_load, torch, recorder)
    around_everywhere(torch, "load", partial(load, "f"))
    recorder.probe.after_import(
        "safetensors.torch", lambda module: around_everywhere(module, "load_file", partial(load, "filename"))
    )


def _load(torch: Any, recorder: Recorder, first: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get(first)
    if not isinstance(source, (str, os.PathLike)):
        source = getattr(source, "name", None)
    if not recorder.watching or not recorder.may_resume or not isinstance(source, (str, os.PathLike)):
        return original(*args, **kwargs)
    try:
        with recorder.unwatched():
            value = original(*args, **kwargs)
    except Exception:
        with recorder.working("noting a failed load"):
            _failed(recorder, os.path.realpath(source))
        raise
    with recorder.working("noting a load"):
        path = os.path.realpath(source)
        if not note_read(recorder, path):
            _note_origin(recorder, path, Contents(value, torch.Tensor))
    return value


def note_read(recorder: Recorder, path: str) -> bool:
    """False if the file is not one that the run knows."""
    version = recorder.store.current(path)
    if version is None:
        return False
    if not version.holds_state or version.generation == recorder.loaded:
        return True
    if version.generation.attempt == recorder.probe.settings["number"]:
        return True
    # A script may also read pretrained weights, or its best score so far, after it has resumed.
    chosen = recorder.probe.settings.get("checkpoint") or {}
    secondary = (
        version.generation == ORIGIN or names.is_best(path) or chosen.get("id") == str(recorder.loaded)
    )
    if recorder.loaded is None or chosen.get("id") == str(version.generation) or not secondary:
        recorder.loaded = version.generation
        recorder.probe.step = version.generation.step
        recorder.probe.emit("loaded", path=path, step=version.generation.step, id=str(version.generation))
    return True


def _note_origin(recorder: Recorder, path: str, contents: Contents) -> None:
    """What the run starts from is pinned, should the trainer overwrite or prune it."""
    stamp = Stamp.of(path)
    if stamp and (contents.is_checkpoint or names.is_companion(path)):
        weights, optimizer = contents.weights, contents.optimizer
        recorder.store.add(Version(path, ORIGIN, stamp, time.time(), weights=weights, optimizer=optimizer))
        note_read(recorder, path)


def _failed(recorder: Recorder, path: str) -> None:
    version = recorder.store.current(path)
    if version and version.generation == recorder.loaded:
        recorder.loaded = None
        recorder.probe.step = 0
    recorder.probe.emit("unreadable", path=path, id=version and str(version.generation))
