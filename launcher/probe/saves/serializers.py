"""Patches the calls that save and load, such as `torch.save`.

Only in these calls can the probe see what a file holds, and when it is complete.
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Callable

from ...checkpoints import files, journal
from ...checkpoints.journal import Holds
from ..patching import around, around_everywhere
from .audit import regular_path
from .keeping import TRUNCATED, UNLINKED
from .pause import Pause
from .recorder import Recorder

# Each entry has a module, its function that saves, that function's parameters up to the file, the name of the
# file's parameter, and a suffix that the function adds to the file's name.
SAVERS = (
    ("torch", "save", ("obj", "f"), "f", ""),
    ("safetensors.torch", "save_file", ("tensors", "filename"), "filename", ""),
    ("safetensors.numpy", "save_file", ("tensor_dict", "filename"), "filename", ""),
    ("pickle", "dump", ("obj", "file"), "file", ""),
    ("numpy", "savez", ("file",), "file", ".npz"),
    ("numpy", "savez_compressed", ("file",), "file", ".npz"),
)
# torch reports a full disk in its own words, with no errno.
_FULL = re.compile("No space left|quota exceeded|file write failed|unexpected pos")


def install(torch: Any, recorder: Recorder) -> None:
    def patch(module: str, name: str, advice: Callable[..., Any]) -> None:
        recorder.probe.after_import(module, lambda found: around_everywhere(found, name, advice))

    def state_dict(original: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.watching:
            with recorder.probe.guard("noting a state dict"):
                recorder.export()
        return original(*args, **kwargs)

    def load_state_dict(original: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.watching:
            with recorder.probe.guard("noting a load"):
                recorder.stages.reads.weights_loaded()
        return original(*args, **kwargs)

    for module, name, names, file, suffix in SAVERS:
        patch(module, name, partial(_save, recorder, names, file, suffix))
    for name in ("save", "save_state_dict", "async_save"):
        patch("torch.distributed.checkpoint.state_dict_saver", name, partial(_save_folder, recorder))
    patch("torch", "load", partial(_load, recorder))
    patch("safetensors.torch", "load_file", partial(_load, recorder))
    around(torch.nn.Module, "state_dict", state_dict)
    around(torch.nn.Module, "load_state_dict", load_state_dict)
    around(torch.optim.Optimizer, "state_dict", partial(_optimizer_state, recorder))


def _save(
    recorder: Recorder,
    names: tuple[str, ...],
    file: str,
    suffix: str,
    original: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The wrapper around each of the `SAVERS`."""
    target = {**dict(zip(names, args)), **kwargs}.get(file)
    is_path = isinstance(target, (str, os.PathLike))
    if not recorder.watching or target is None:
        return original(*args, **kwargs)

    def write(to: Any = target) -> Any:
        with recorder.probe.muting():
            if file in kwargs:
                return original(*args, **{**kwargs, file: to})
            return original(*(to if each is target else each for each in args), **kwargs)

    pause = path = holds = None
    with recorder.working("looking at what is saved"):
        name = os.fspath(target) if is_path else getattr(target, "name", None)
        name = os.readlink(f"/proc/self/fd/{name}") if isinstance(name, int) else name  # from `os.fdopen`
        name = name + suffix if is_path and isinstance(name, str) and not name.endswith(suffix) else name
        path = regular_path(recorder, name)
        if not (path and os.path.dirname(path) in recorder.folders):
            pause, holds, contents = recorder.examine(
                [e for e in (*args, *kwargs.values()) if e is not target], path
            )
            holds = recorder.observe(pause, holds, contents, path) if holds and path else holds
        if path and is_path and not holds:  # torch and safetensors open it in native code
            recorder.opening(path, TRUNCATED)
        if pause and path and (path in pause.files or path in pause.waiting):
            pause.serialized.add(path)
    if not (pause and holds):
        return write()
    if path is None:  # a save to memory, which Lightning then writes to a file
        result = write()
        pause.buffered = (holds, target.tell()) if hasattr(target, "getbuffer") else None
        return result
    with recorder.probe.saving():
        if not is_path:
            return _to_open_file(recorder, pause, path, holds, target, write)
        try:
            return _to_path(recorder, pause, path, holds, os.path.basename(str(name)), write)
        except Exception as error:
            # The room that our copies take must not be what ends the run.
            if not (_FULL.search(str(error)) and recorder.keeper.make_room()):
                raise
        return _to_path(recorder, pause, path, holds, os.path.basename(str(name)), write)


def _to_open_file(recorder: Recorder, pause: Pause, path: str, holds: Holds, file: Any, write: Any) -> Any:
    if "a" in str(getattr(file, "mode", "")):
        return write()
    with recorder.working("recording a checkpoint"):
        pause.busy.add(path)
        recorder.opening(path, None, holds, pause)
    result = write()
    with recorder.working("recording a checkpoint"):
        pause.busy.discard(path)
        recorder.opening(path, None, holds, pause)  # more may follow before it is closed
        recorder.report_saved(pause, path)
    return result


def _to_path(recorder: Recorder, pause: Pause, path: str, holds: Holds, name: str, write: Any) -> Any:
    """Save to a path: atomically if that overwrites a checkpoint and nobody could tell, otherwise plainly."""
    keeper, temporary = recorder.keeper, None
    with recorder.probe.muting(), ExitStack() as stack:
        with recorder.working("keeping a checkpoint"):
            if (path in keeper.tracked or keeper.is_origin(path)) and keeper.can_replace(path):
                with suppress(OSError):  # under the same name, which torch writes into the file
                    temporary = stack.enter_context(files.replacement(path, keeper.scratch, name))
            if temporary is None:
                pause.busy.add(path)
                recorder.opening(path, TRUNCATED, holds, pause)
        result = write(temporary) if temporary else write()
        with recorder.working("recording a checkpoint"):
            if temporary:
                recorder.opening(path, UNLINKED, holds, pause)
            recorder.seal(pause, path, temporary)
        if temporary:
            try:
                os.replace(temporary, path)
            except OSError:  # a mount without rename, or a file that is itself a mount
                shutil.copyfile(temporary, path)
    return result


def _save_folder(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper around `torch.distributed.checkpoint`, whose threads may write long after the step."""
    folder = None
    with recorder.working("recording a checkpoint") if recorder.watching else recorder.probe.muting():
        writer = kwargs.get("storage_writer", args[1] if args[1:] else None)
        name = kwargs.get("checkpoint_id") or getattr(writer, "path", None)
        if name and recorder.probe.claimed and "://" not in str(name):
            folder = recorder.begin_folder(os.path.realpath(name), args[0] if args else kwargs["state_dict"])
    if folder is None:
        return original(*args, **kwargs)
    try:
        with recorder.probe.saving():
            result = original(*args, **kwargs)
    except BaseException:
        recorder.end_folder(folder, complete=False)
        raise
    future = getattr(result, "upload_completion", result)
    if hasattr(future, "add_done_callback"):
        future.add_done_callback(lambda done: recorder.end_folder(folder, complete=not done.exception()))
    else:
        recorder.end_folder(folder, complete=True)
    return result


def _optimizer_state(recorder: Recorder, original: Any, optimizer: Any) -> Any:
    """The wrapper around `Optimizer.state_dict`, which records the fingerprint on the ranks above 0.

    Another rank may gather and write their shards, and after a restart each must recognise its own.
    """
    stage = recorder.stages.current
    if recorder.watching and stage and optimizer in stage.optimizers:
        with recorder.working("recording a checkpoint"):
            recorder.export(of_optimizer=True)
            is_routine, stage.exported_at = stage.step - stage.exported_at <= 1, stage.step
            if recorder.probe.rank and not is_routine:
                recorder.observe(recorder.pause(), None)
    return original(optimizer)


def _load(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("f", kwargs.get("filename"))
    name = source if isinstance(source, (str, os.PathLike)) else getattr(source, "name", None)
    if not recorder.watching or not isinstance(name, (str, os.PathLike)):
        return original(*args, **kwargs)
    try:
        if "trust_own_checkpoints" in recorder.probe.remedies:
            from ..remedies import trust_own_checkpoints

            return trust_own_checkpoints.load(recorder, name, source, original, args, kwargs)
        return original(*args, **kwargs)
    except Exception:
        with recorder.working("noting a failed load"):
            recorder.seal_if_open(os.path.realpath(name))
            recorder.stages.record(journal.Read(os.path.realpath(name), failed=True))
        raise
    finally:
        if original.__name__ == "load_file":  # it opens the file in native code
            with recorder.working("noting a load"):
                recorder.stages.reads.note(os.fsdecode(name))
