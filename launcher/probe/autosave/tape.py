"""Records the numbers that the script reads from tensors, and gives them back in a fast-forward.

Dry steps compute nothing, yet early stopping, "best so far" and a simulator must go the way that they went.
"""

from __future__ import annotations

import dis
import functools
import itertools
import marshal
import sys
import threading
import zlib
from collections import Counter, defaultdict, deque
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, Iterator

from ...shared.paths import PACKAGE, is_under
from .position import is_standard
from .store import Damaged

if TYPE_CHECKING:
    from ..core import Probe
    from .loaders import Loaders

_SCALARS = ("item", "__bool__", "__float__", "__int__", "__index__")
_ARRAYS = ("tolist", "numpy")
_FIRST_ROOM, _ROOM_PER_STEP = 2**26, 2**14  # bytes of arrays that may be recorded
_GAP = ...  # in place of an array that was not
_BUFFERED = 2**18  # bytes
_SCALAR_BYTES = 16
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

    def add(self, step: int, site: int, value: Any, size: int) -> None:
        self._steps.setdefault(step, {}).setdefault(site, []).append(value)
        self._count += size

    def has_room(self, size: int, steps: int) -> bool:
        """Whether to record an array after so many steps. Half of the cap is kept for single numbers."""
        return self.size + self._count + size <= min(self.cap / 2, _FIRST_ROOM + _ROOM_PER_STEP * steps)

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
        self.has_gaps = False  # a dry step has had to do with an array that is not on the tape
        self.has_new_reads = False  # or with a number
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
        value = self._values[site].popleft() if self._values[site] else None
        self.has_gaps |= value is _GAP
        self.has_new_reads |= value is None
        return value


def _records(path: Path, size: int) -> Iterator[Any]:
    with path.open("rb") as file:
        while file.tell() < size:
            yield marshal.load(file)


class _Read:
    """Stands in for a method of `Tensor`.

    It is a descriptor, so that the method is still called from the script's own frame. torch's warnings then
    name the script's line, and `Tensor.item` stays the function that subclasses of `Tensor` know.
    """

    def __init__(self, tape: Tape, original: Any, is_array: bool) -> None:
        self._tape, self._original, self._is_array = tape, original, is_array

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        original, tape = self._original, self._tape
        if tensor is None:
            return original
        if not (tape.is_on and (site := tape.site(sys._getframe().f_back))):
            return original.__get__(tensor)
        passed = functools.partial(tape.pass_on, site, tensor if self._is_array else None)
        if original.__name__ == "numpy":  # the only one that takes arguments
            return lambda *args, **kwargs: passed(original(tensor, *args, **kwargs))
        return map(passed, map(original, itertools.repeat(tensor))).__next__


class Tape:
    """The patches of the methods by which numbers leave a tensor."""

    def __init__(self, probe: Probe, loaders: Loaders) -> None:
        self.probe, self.loaders = probe, loaders
        self.recording: Recording | None = None
        self.playback: Playback | None = None
        self.is_paused = False
        self._callers: dict[CodeType, tuple[int, int]] = {}
        self._lines: dict[CodeType, dict[int, int]] = {}

    def install(self) -> None:
        def hide_from_compiler(eval_frame: Any) -> None:
            for function in (_Read.__get__, Tape.pass_on, Tape.site, Tape._line, _line_keys, _pack, _unpack):
                eval_frame.skip_code(function.__code__)

        tensor = sys.modules["torch"].Tensor
        for name in (*_SCALARS, *_ARRAYS):
            setattr(tensor, name, _Read(self, getattr(tensor, name), name in _ARRAYS))
        self.probe.after_import("torch._dynamo.eval_frame", hide_from_compiler)

    @property
    def is_on(self) -> bool:
        if self.recording is None or self.is_paused or self.loaders.fetching:
            return False
        return self.probe.claimed and threading.get_ident() == self.probe.thread

    def pass_on(self, site: int, array: Any, value: Any) -> Any:
        """Record `value`, or the one that a playback has in its place, and return it."""
        recording, step = self.recording, self.probe.beat.step
        if recording is None:
            return value
        size = _SCALAR_BYTES if array is None else _SCALAR_BYTES + 8 * array.numel()
        if self.playback and (packed := self.playback.take(step, site)) is not None:
            value = value if packed is _GAP or packed == _pack(value) else _unpack(packed)
        else:
            packed = (
                _pack(value) if array is None or recording.has_room(size, self.probe.steps.count) else _GAP
            )
        if packed is not None:
            recording.add(step, site, packed, _SCALAR_BYTES if packed is _GAP else size)
        return value

    def site(self, frame: Any) -> int:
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
                line = 0 if depth else self._line(code, frame.f_lineno)
                site, depth = (31 * site + function + line) % 2**31, depth + 1
            elif role == _INTERNAL and not depth:
                return 0
            frame = frame.f_back
        return site

    def _line(self, code: CodeType, number: int) -> int:
        if code not in self._lines:
            self._lines[code] = _line_keys(code)
        return self._lines[code].get(number, 0)


def _line_keys(code: CodeType) -> dict[int, int]:
    """For each line a checksum of the names on it. Unlike its number, that outlasts an edit elsewhere."""
    starts, line = dict(dis.findlinestarts(code)), 0
    names: dict[int, set[str]] = defaultdict(set)
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        if step.opcode not in dis.hasconst and isinstance(step.argval, str):
            names[line].add(step.argval)
    keys: dict[int, int] = {}
    counts: Counter[str] = Counter()
    for line in sorted(names):
        text = " ".join(sorted(names[line]))
        counts[text] += 1
        keys[line] = zlib.crc32(text.encode(), counts[text])
    return keys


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
