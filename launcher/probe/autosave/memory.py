"""The memory behind tensors and NumPy arrays, as bytes.

An autosave holds whole storages. Writing one back in place restores every view of it, also those that only an
iterator or native code refers to.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import zlib
from typing import Any, NamedTuple

from ..model.tensors import is_freed, local, storage

_ROW = 4096  # bytes that are added up to one number of a checksum
_SUMMED_FROM = 2**20


class Memory:
    """One storage. `flat` is a tensor or an array of its bytes."""

    def __init__(self, flat: Any) -> None:
        self.flat, self.size = flat, len(flat)
        self.device = str(flat.device) if hasattr(flat, "data_ptr") else "numpy"
        self.key = self.device, flat.data_ptr() if hasattr(flat, "data_ptr") else _address(flat)

    @classmethod
    def allocate(cls, size: int, device: str) -> Memory:
        if device == "numpy":
            return cls(sys.modules["numpy"].empty(size, "u1"))
        torch = sys.modules["torch"]
        return cls(torch.empty(size, dtype=torch.uint8, device=device))

    @classmethod
    def copy_of(cls, data: Any) -> Memory:
        copy = cls.allocate(len(data), "cpu")
        copy.write(data)
        return copy

    @property
    def is_writable(self) -> bool:
        return self.device != "numpy" or self.flat.flags.writeable

    def read(self) -> memoryview:
        return _bytes(self.flat)

    def write(self, data: bytes) -> None:
        if self.device in ("numpy", "cpu"):
            _bytes(self.flat)[:] = data
        else:
            self.flat.copy_(Memory.copy_of(data).flat)

    def checksum(self) -> int:
        """Covers every byte. A large storage is first summed where it lies, which is far faster."""
        summed = self.size // _ROW * _ROW if self.size >= _SUMMED_FROM else 0
        checksum = zlib.crc32(_bytes(self.flat[summed:]))
        if summed:
            words, octets = ("i8", "u1") if self.device == "numpy" else _torch_types()
            sums = self.flat[:summed].view(words).reshape(-1, _ROW // 8).sum(1)
            checksum = zlib.crc32(_bytes(sums.view(octets)), checksum)
        return checksum


class View(NamedTuple):
    """A tensor or an array: where its values lie in a `Memory`."""

    dtype: str
    offset: int
    shape: list[int]
    strides: list[int]

    def of(self, memory: Memory) -> Any:
        if memory.device == "numpy":
            array = sys.modules["numpy"].ndarray
            return array(self.shape, self.dtype, memory.flat, self.offset, self.strides)
        torch = sys.modules["torch"]
        empty = torch.empty(0, dtype=getattr(torch, self.dtype), device=memory.device)
        return empty.set_(storage(memory.flat), self.offset, self.shape, self.strides)


def locate(value: Any) -> tuple[Memory, View] | None:
    """Where a tensor or an array lies. None if it is empty or unreadable, or maps a file."""
    return _of_array(value) if hasattr(type(value), "flags") else _of_tensor(value)


def _of_tensor(tensor: Any) -> tuple[Memory, View] | None:
    torch = sys.modules["torch"]
    is_wrapper = type(tensor) is not torch.Tensor and "__torch_dispatch__" in vars(type(tensor))
    if is_wrapper and not hasattr(tensor, "_local_tensor"):
        return None
    with torch._C.DisableTorchFunction():  # that is the script's code
        part = local(tensor)
    if part is None or is_freed(part):
        return None
    flat = torch.empty(0, dtype=torch.uint8, device=part.device).set_(storage(part))
    dtype = str(part.dtype).rpartition(".")[2]
    return Memory(flat), View(dtype, part.storage_offset(), list(part.shape), list(part.stride()))


def _of_array(array: Any) -> tuple[Memory, View] | None:
    numpy, root = sys.modules["numpy"], array
    while isinstance(root.base, numpy.ndarray):
        root = root.base
    is_dense = root.flags.c_contiguous or root.flags.f_contiguous
    if not (array.size and is_dense) or root.dtype.kind in "OVT" or isinstance(root.base, mmap.mmap):
        return None
    flat = numpy.asarray(root).reshape(-1, order="A").view("u1")
    offset = _address(array) - _address(flat)
    return Memory(flat), View(array.dtype.str, offset, list(array.shape), list(array.strides))


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _torch_types() -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    return torch.int64, torch.uint8


def _bytes(flat: Any) -> memoryview:
    if not hasattr(flat, "data_ptr"):
        return memoryview(flat)
    on_host = flat.cpu()
    # Not through NumPy, which the trainer may lack.
    buffer: Any = (ctypes.c_ubyte * len(on_host)).from_address(on_host.data_ptr())
    buffer.owner = on_host
    return memoryview(buffer).cast("B")
