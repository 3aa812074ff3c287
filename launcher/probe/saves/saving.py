"""`torch.save` and safetensors' `save_file`, made atomic and judged."""

from __future__ import annotations

import io
import math
import os
import re
import shutil
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Callable

from ...checkpoints import names
from ...checkpoints.contents import INF, NAN, Contents, Verdict
from ...checkpoints.versions import Stamp
from ..patching import around_everywhere
from .recorder import EDITED, TRUNCATED, UNLINKED, Recorder
from .syncing import syncing

# torch reports a full disk in its own words, with no errno.
_FULL = re.compile("No space left|quota exceeded|file write failed|unexpected pos")

Write = Callable[[Any], Any]


def install(torch: Any, recorder: Recorder) -> None:
    saver = Saver(torch, recorder)
    around_everywhere(torch, "save", partial(saver.save, ("obj", "f")))
    recorder.probe.after_import(
        "safetensors.torch",
        lambda module: around_everywhere(module, "save_file", partial(saver.save, ("tensors", "filename"))),
    )


class Saver:
    def __init__(self, torch: Any, recorder: Recorder) -> None:
        self.torch = torch
        self.recorder = recorder

    def save(self, first_two: tuple[str, str], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(first_two, args)), **kwargs}
        if not self.recorder.watching or not all(name in given for name in first_two):
            return original(*args, **kwargs)
        value, target = (given.pop(name) for name in first_two)

        def write(to: Any) -> Any:
            with self.recorder.unwatched():
                return original(value, to, *args[2:], **given)

        if isinstance(target, io.BytesIO):
            return self._to_buffer(value, target, write)
        is_path = isinstance(target, (str, os.PathLike))
        path = _regular_path(target if is_path else getattr(target, "name", None))
        if path is None:
            return write(target)
        with self.recorder.probe.saving():
            contents = self._contents(value, path)
            if not is_path:
                return self._in_place(contents, path, target, write)
            try:
                return self._atomically(contents, path, target, write)
            except Exception as error:
                # The room that our copies take must not be what ends the run.
                if not (_FULL.search(str(error)) and self.recorder.make_room()):
                    raise
            return self._atomically(contents, path, target, write)

    def _atomically(self, contents: Contents | None, path: str, target: Any, write: Write) -> Any:
        recorder = self.recorder
        with recorder.unwatched(), ExitStack() as stack:
            temporary = None
            # A read-only file or a missing folder must fail as it would without us.
            if not os.path.exists(path) or os.access(path, os.W_OK):
                with suppress(OSError):
                    named = os.path.join(os.path.dirname(path), os.path.basename(target))
                    temporary = stack.enter_context(recorder.store.files.staging(named))
            if temporary is None:
                return self._in_place(contents, path, target, write)
            with syncing(temporary, path, _size(contents)) as written:
                result = write(temporary)
                written()
                verdict = None
                with recorder.working("judging a checkpoint"):
                    verdict = contents and self._judge(contents, path)
            with suppress(OSError):
                shutil.copymode(path, temporary)
            with recorder.working("recording a checkpoint"):
                if verdict:  # before the rename, so that no death leaves a checkpoint that has no record
                    recorder.record(recorder.version(path, Stamp.of(temporary), verdict))
                recorder.preserve(path, UNLINKED)
            try:
                os.replace(temporary, path)
            except OSError:  # a mount without rename, or a file that is itself a mount
                with recorder.working("keeping a checkpoint"):
                    recorder.preserve(path, EDITED)
                shutil.copyfile(temporary, path)
                with suppress(OSError):
                    shutil.copystat(temporary, path)
        with recorder.working("thinning checkpoints"):
            recorder.tidy()
        return result

    def _in_place(self, contents: Contents | None, path: str, target: Any, write: Write) -> Any:
        recorder = self.recorder
        is_open = hasattr(target, "flush")
        with recorder.working("keeping a checkpoint"):
            if os.access(path, os.W_OK):
                recorder.preserve(path, EDITED if is_open else TRUNCATED)
            if contents and os.path.isdir(os.path.dirname(path)):
                recorder.claim(path)
        result = write(target)
        with recorder.working("recording a checkpoint"):
            if contents:
                if is_open:
                    target.flush()
                recorder.record(recorder.version(path, Stamp.of(path), self._judge(contents, path)))
            recorder.tidy()
        return result

    def _to_buffer(self, value: Any, buffer: io.BytesIO, write: Write) -> Any:
        result = write(buffer)
        with self.recorder.working("judging a checkpoint"):
            contents = Contents(value, self.torch.Tensor)
            if contents.is_checkpoint:
                with self.recorder.probe.saving(), buffer.getbuffer() as view:
                    stamp = Stamp.sample(len(view), lambda length, at: bytes(view[at : at + length]))
                    self.recorder.hold(stamp, self._judge(contents, ""))
        return result

    def _contents(self, value: Any, path: str) -> Contents | None:
        """None if this is no part of a checkpoint, but a cache of features or the like."""
        with self.recorder.working("looking at what is saved"):
            contents = Contents(value, self.torch.Tensor)
            if contents.is_checkpoint or names.is_companion(path) or self._is_declared(path):
                return contents
        return None

    def _is_declared(self, path: str) -> bool:
        return names.matching(path, self.recorder.patterns) == path or path.endswith("model.safetensors")

    def _judge(self, contents: Contents, path: str) -> Verdict:
        verdict = contents.judge(_flaw, self.recorder.probe.weights_finite)
        if contents.is_checkpoint:
            return verdict
        return verdict._replace(weights=True) if self._is_declared(path) else Verdict()


def _regular_path(name: Any) -> str | None:
    """Where a save to `name` ends up, unless that is a device, a pipe or a folder."""
    if not isinstance(name, (str, os.PathLike)) or not isinstance(os.fspath(name), str):
        return None
    try:
        path = os.path.realpath(name)
    except (OSError, ValueError):
        return None
    special = str(name).startswith(("/dev/fd/", "/dev/std", "/proc/")) or str(name).endswith(os.sep)
    return None if special or (os.path.exists(path) and not os.path.isfile(path)) else path


def _size(contents: Contents | None) -> int:
    with suppress(RuntimeError, TypeError):
        return sum(each.numel() * each.element_size() for each in contents.tensors) if contents else 0
    return 0


def _flaw(tensor: Any) -> str | None:
    """Looks at this rank's part only, and allocates nothing of the tensor's size."""
    if hasattr(tensor, "to_local"):
        return _flaw(tensor.to_local())
    if hasattr(tensor, "local_shards"):
        return max(filter(None, (_flaw(shard.tensor) for shard in tensor.local_shards())), default=None)
    try:
        if not tensor.is_floating_point() or not tensor.numel():
            return None
        values = tensor.detach()
        # The sum is the quickest test, but it may overflow on finite values.
        if math.isfinite(values.sum().item()):
            return None
        ends = values.min().item(), values.max().item()
    except (RuntimeError, TypeError):  # a meta, sparse or 8-bit tensor
        return None
    return NAN if any(map(math.isnan, ends)) else INF if any(map(math.isinf, ends)) else None
