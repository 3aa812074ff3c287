"""Records the numbers that the script reads from tensors, and gives them back in a fast-forward.

Dry steps compute nothing, yet early stopping, "best so far" and a simulator must go the way that they went.
"""

from __future__ import annotations

import functools
import marshal
import sys
import threading
import zlib
from collections import defaultdict, deque
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ...shared.paths import PACKAGE, is_under
from .position import is_standard
from .store import Damaged

if TYPE_CHECKING:
    from ..core import Probe
    from .loaders import Loaders

_SCALARS = ("item", "__bool__", "__float__", "__int__", "__index__")
_ARRAYS = ("tolist", "numpy")
_MOST_VALUES = 4096  # of one array; a larger one is an image or a table of results
_BUFFERED = 2**12  # reads
_CALLERS = 8
# Whose code a frame runs: the script's or a library's, torch's or ours, or one that reads for its caller.
_SCRIPT, _INTERNAL, _ON_BEHALF = range(3)


class Recording:
    """The tape of one stage: a file of records `(step, {call site: values})`."""

    def __init__(self, path: Path, cap: float) -> None:
        self.path, self.cap = path, cap
        self.size = 0
        self._steps: dict[int, dict[int, list[Any]]] = {}
        self._count = 0

    def add(self, step: int, site: int, value: Any) -> None:
        self._steps.setdefault(step, {}).setdefault(site, []).append(value)
        self._count += 1

    @property
    def is_due(self) -> bool:
        return self._count > _BUFFERED

    def flush(self) -> None:
        """Raises OSError on a full disk, and may then be called again."""
        data = b"".join(map(marshal.dumps, self._steps.items()))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("r+b" if self.size else "wb") as file:
            file.seek(self.size)
            file.write(data)
        self.size, self._steps, self._count = self.size + len(data), {}, 0


class Playback:
    """The first `size` bytes of a tape, read as the steps go by."""

    def __init__(self, path: Path, size: int) -> None:
        if not path.exists() or path.stat().st_size < size:
            raise Damaged("the autosave's tape is incomplete")
        self._records = _records(path, size)
        self._ahead = next(self._records, None)
        self._step = -1
        self._values: dict[int, deque[Any]] = {}

    def take(self, step: int, site: int) -> Any:
        """The next value that was read there; None if this read is new, as one on a timer may be."""
        if step != self._step:
            self._step, self._values = step, defaultdict(deque)
            while self._ahead and self._ahead[0] <= step:
                for where, values in self._ahead[1].items() if self._ahead[0] == step else ():
                    self._values[where].extend(values)
                self._ahead = next(self._records, None)
        return self._values[site].popleft() if self._values[site] else None


def _records(path: Path, size: int) -> Iterator[Any]:
    with path.open("rb") as file:
        while file.tell() < size:
            yield marshal.load(file)


class Tape:
    """The patches of the methods by which numbers leave a tensor."""

    def __init__(self, probe: Probe, loaders: Loaders) -> None:
        self.probe, self.loaders = probe, loaders
        self.recording: Recording | None = None
        self.playback: Playback | None = None
        self.is_paused = False
        self._callers: dict[CodeType, tuple[int, int]] = {}

    def install(self) -> None:
        tensor = sys.modules["torch"].Tensor
        for name in (*_SCALARS, *_ARRAYS):
            setattr(tensor, name, self._wrap(getattr(tensor, name), name))
        self._hide_from_compiler(tensor.item.__code__)

    def _wrap(self, original: Any, name: str) -> Callable[..., Any]:
        @functools.wraps(original)
        def read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            value = original(tensor, *args, **kwargs)
            if self.recording is None or self.is_paused or self.loaders.fetching:
                return value
            return self._pass(name, tensor, value, sys._getframe().f_back)

        read.__module__, read.__qualname__ = "torch", f"Tensor.{name}"  # for pickle
        return read

    def _hide_from_compiler(self, wrapper: CodeType) -> None:
        def hide(eval_frame: Any) -> None:
            for code in (wrapper, self._pass.__code__, self._site.__code__, _pack.__code__, _unpack.__code__):
                eval_frame.skip_code(code)

        self.probe.after_import("torch._dynamo.eval_frame", hide)

    def _pass(self, name: str, tensor: Any, value: Any, caller: Any) -> Any:
        """Record `value`, or the one that a playback has in its place, and return it."""
        recording, site = self.recording, self._site(caller)
        if not (site and recording and self.probe.claimed) or threading.get_ident() != self.probe.thread:
            return value
        if name in _ARRAYS and (tensor.numel() > _MOST_VALUES or 2 * recording.size > recording.cap):
            return value
        step, packed = self.probe.beat.step, _pack(value)
        if self.playback and (taped := self.playback.take(step, site)) is not None and taped != packed:
            packed, value = taped, _unpack(taped)
        if packed is not None:
            recording.add(step, site, packed)
        return value

    def _site(self, frame: Any) -> int:
        """A number for the line that reads and for its callers; 0 if torch reads for itself.

        The callers tell a helper's use in the loop from its use in a model, which a dry step does not run.
        """
        site = depth = 0
        while frame and depth < _CALLERS:
            code = frame.f_code
            if code not in self._callers:
                self._callers[code] = _role(frame), zlib.crc32(code.co_name.encode())
            role, function = self._callers[code]
            if role == _SCRIPT:
                line = (
                    0 if depth else frame.f_lineno - code.co_firstlineno
                )  # edits elsewhere do not change it
                site, depth = (31 * site + function + line) % 2**31, depth + 1
            elif role == _INTERNAL and not depth:
                return 0
            frame = frame.f_back
        return site


def _role(frame: Any) -> int:
    module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
    if module in ("torch._tensor", "torch.optim.lr_scheduler") or is_standard(file):
        return _ON_BEHALF
    return _INTERNAL if module.partition(".")[0] == "torch" or is_under(file, str(PACKAGE)) else _SCRIPT


def _pack(value: Any) -> Any:
    """A copy that `marshal` can write, or None."""
    if type(value) in (bool, int, float, complex):
        return value
    if type(value) is list:
        return marshal.dumps(value, 2)
    return (value.dtype.str, value.shape, value.tobytes()) if hasattr(value, "tobytes") else None


def _unpack(packed: Any) -> Any:
    if type(packed) is tuple:
        return sys.modules["numpy"].frombuffer(packed[2], packed[0]).reshape(packed[1]).copy()
    return marshal.loads(packed) if type(packed) is bytes else packed
