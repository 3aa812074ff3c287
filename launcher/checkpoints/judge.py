"""Judges files on disk: `main` prints a line of JSON for each. It imports no torch and runs no pickled code.

Every name in a pickle becomes an inert stand-in, so files that hold the trainer's own classes can be
judged too. Tensors are read in blocks, straight from the archive.
"""

from __future__ import annotations

import io
import json
import math
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from functools import partial
from typing import IO, Any, Callable, NamedTuple

from .contents import INF, NAN, Contents, Verdict

_BLOCK = 1 << 22
_MOST_HEADER = 100_000_000  # safetensors' own limit


class _Float(NamedTuple):
    size: int
    exponent: int  # its bits in the most significant byte
    decode: Callable[[bytes], float]


_HALF = _Float(2, 0x7C, lambda data: struct.unpack("<e", data)[0])
_BFLOAT = _Float(2, 0x7F, lambda data: struct.unpack("<f", b"\0\0" + data)[0])
_SINGLE = _Float(4, 0x7F, lambda data: struct.unpack("<f", data)[0])
_DOUBLE = _Float(8, 0x7F, lambda data: struct.unpack("<d", data)[0])
_FLOATS = {
    **{"HalfStorage": _HALF, "BFloat16Storage": _BFLOAT, "FloatStorage": _SINGLE, "DoubleStorage": _DOUBLE},
    **{"F16": _HALF, "BF16": _BFLOAT, "F32": _SINGLE, "F64": _DOUBLE},
}


class _Tensor:
    is_leaf = True

    def __init__(self, source: Callable[[], IO[bytes]], kind: _Float | None, start: int, length: int) -> None:
        self.source, self.kind, self.start, self.length = source, kind, start, length
        self.requires_grad = False

    def flaw(self) -> str | None:
        if self.kind is None:
            return None
        found = None
        with self.source() as file:
            file.seek(self.start)
            for offset in range(0, self.length, _BLOCK):
                found = _flaw(file.read(min(_BLOCK, self.length - offset)), self.kind) or found
                if found == NAN:
                    break
        return found


def _flaw(data: bytes, kind: _Float) -> str | None:
    suspect = bytes(byte & kind.exponent == kind.exponent for byte in range(256))
    marks = data[kind.size - 1 :: kind.size].translate(suspect)
    found = None
    index = marks.find(1)
    while index >= 0 and found != NAN:
        value = kind.decode(data[index * kind.size : (index + 1) * kind.size])
        found = NAN if math.isnan(value) else INF if math.isinf(value) else found
        index = marks.find(1, index + 1)
    return found


class _StandIn:
    """Takes the place of any class or function, and only remembers what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __new__(cls, *arguments: Any, **keywords: Any) -> _StandIn:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {"given": state})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__dict__[key] = value

    def append(self, item: Any) -> None:
        self.__dict__.setdefault("appended", []).append(item)


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, index: str) -> None:
        super().__init__(archive.open(index))
        self._archive = archive
        self._prefix = index[: -len(".pkl")]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # New objects each time, as a pickle may set attributes on what it is handed.
        if name.startswith("_rebuild_tensor"):
            return partial(_rebuild_tensor)
        if name.startswith("_rebuild_parameter"):
            return partial(_rebuild_parameter)
        return type(name, (_StandIn,), {})

    def persistent_load(self, saved: Any) -> Any:
        source = partial(self._archive.open, f"{self._prefix}/{saved[2]}")
        return _Tensor(source, _FLOATS.get(saved[1].__name__), 0, 0)


def _rebuild_tensor(storage: _Tensor, offset: int, sizes: Any, strides: Any, *rest: Any) -> _Tensor:
    width = storage.kind.size if storage.kind else 0
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides)) if all(sizes) else 0
    return _Tensor(storage.source, storage.kind, offset * width, span * width)


def _rebuild_parameter(tensor: Any, *rest: Any) -> Any:
    tensor.requires_grad = True
    return tensor


def _safetensors_header(path: str) -> tuple[dict[str, Any], int]:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _MOST_HEADER)))
    header.pop("__metadata__", None)
    return header, 8 + length


def _format(path: str) -> str | None:
    with open(path, "rb") as file:
        start = file.read(9)
    if b"PK\x03\x04".startswith(start[:4]):  # an empty file too
        return "zip"
    # A text may have a brace there too, but its first bytes never spell so small a length.
    has_header = start[8:] == b"{" and int.from_bytes(start[:8], "little") <= _MOST_HEADER
    return "safetensors" if has_header or path.endswith(".safetensors") else None


def is_torn(path: str) -> bool:
    """Quick, and True only when it is certain."""
    kind = _format(path)
    try:
        if kind == "zip":
            zipfile.ZipFile(path).close()
        elif kind == "safetensors":
            header, start = _safetensors_header(path)
            end = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
            with open(path, "rb") as file:
                return file.seek(0, 2) < end
    except (zipfile.BadZipFile, ValueError, LookupError, TypeError, AttributeError, NotImplementedError):
        return True
    return False


def judge(path: str) -> Verdict | None:
    """None for a format that we cannot read."""
    kind = _format(path)
    if kind == "safetensors":
        header, start = _safetensors_header(path)
        tensors = {}
        for name, entry in header.items():
            first, last = entry["data_offsets"]
            tensors[name] = _Tensor(
                partial(io.FileIO, path), _FLOATS.get(entry["dtype"]), start + first, last - first
            )
        return Contents(tensors, _Tensor).judge(_Tensor.flaw, lambda: None)
    if kind is None:
        return None
    with zipfile.ZipFile(path) as archive:
        index = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
        if index is None:
            return None
        # torch can be told to leave the checksums out.
        checked = bool(archive.getinfo(index).CRC)
        if checked and archive.testzip():
            return Verdict(healthy=False)
        return Contents(_Reader(archive, index).load(), _Tensor).judge(_Tensor.flaw, lambda: None)


def main() -> None:
    for path in json.load(sys.stdin):
        try:
            verdict = judge(path)
        except Exception:  # a pickle can make anything go wrong, and that does not prove it corrupt
            verdict = None
        print(json.dumps(verdict), flush=True)
