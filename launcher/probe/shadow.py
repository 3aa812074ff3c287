"""Redirects a process's file writes into a private shadow folder, from which it can still read them back.

It serves the ranks above 0 under the remedy `ddp`, and the steps of a fast-forward. Dropping the writes would
not do: a script may rename what it has written, or load it again.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import os
import pathlib
import shutil
import threading
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from .imports import after_import
from .patching import Patches

READERS = ("stat", "lstat", "access", "readlink", "chdir", "listxattr", "getxattr")
CHANGERS = ("remove", "unlink", "rmdir", "chmod", "chown", "utime", "truncate", "setxattr")
# Caches are made to be shared between processes, and native code that reads them would miss the shadow.
CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
SHARED = ("/dev", "/proc", "/sys", "~/.cache", "~/.triton")
Function = Callable[..., Any]


class Native(NamedTuple):
    """A function that opens a path in native code, where the patches of Python's file functions miss it."""

    module: str
    name: str
    position: int
    keyword: str
    writes: bool


NATIVE = (
    Native("torch", "save", 1, "f", True),
    Native("torch", "load", 0, "f", False),
    Native("torch.jit", "save", 1, "f", True),
    Native("safetensors.torch", "save_file", 1, "filename", True),
    Native("safetensors.torch", "load_file", 0, "filename", False),
    Native("cv2", "imwrite", 0, "filename", True),
)


class Shadow:
    """A copy-on-write overlay of the file system, made by patching Python's file functions.

    Writes go under `root`, except in the `shared` folders and caches. Reads prefer what lies there.
    """

    def __init__(self, root: str, shared: list[str]) -> None:
        self.root = os.path.abspath(root)
        caches = [os.environ[name] for name in CACHE_VARIABLES if os.environ.get(name)]
        folders = [*shared, *caches, *map(os.path.expanduser, SHARED)]
        self.shared = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
        self.patches = Patches()
        self._thread = threading.local()

    def install(self) -> None:
        patches: list[tuple[Any, Sequence[str], Function]] = [
            (builtins, ["open"], self._open),
            (os, ["open"], self._open_descriptor),
            (os, READERS, self._read),
            (os, CHANGERS, self._change),
            (shutil, ["rmtree"], self._change),
            (os, ["mkdir"], self._mkdir),
            (os, ["rename", "replace"], self._rename),
            (os, ["link", "symlink"], self._link),
            (os, ["listdir"], self._listdir),
            (os, ["scandir"], self._scandir),
        ]
        accessor = getattr(pathlib, "_NormalAccessor", None)  # up to Python 3.10, with its own references
        for module, names, advice in patches:
            for name in names:
                original = getattr(module, name, None)
                self.patches.add(module, name, self.outermost(advice))
                if original and getattr(accessor, name, None) is original:
                    setattr(accessor, name, staticmethod(getattr(module, name)))
        self.patches.spread()
        for native in NATIVE:
            after_import(native.module, functools.partial(self._divert, native))

    def _divert(self, native: Native, module: Any) -> None:
        def call(original: Function, *args: Any, **kwargs: Any) -> Any:
            given = args[native.position] if len(args) > native.position else kwargs.get(native.keyword)
            path = self.to_write(given) if native.writes else self.to_read(given)
            if len(args) > native.position:
                args = (*args[: native.position], path, *args[native.position + 1 :])
            else:
                kwargs[native.keyword] = path
            if native.writes and self.omits(native, path):
                return None
            # What lies in the shadow is no checkpoint of the run, so it bypasses the probe's own wrappers.
            hidden = native.writes or str(getattr(path, "name", path)).startswith(self.root)
            return (inspect.unwrap(original) if hidden else original)(*args, **kwargs)

        self.patches.add(module, native.name, self.outermost(call))
        self.patches.spread()

    def omits(self, native: Native, target: Any) -> bool:
        """Whether a native write to `target` need not be carried out."""
        return False

    def empty(self) -> None:
        self.outermost(lambda remove: remove(self.root, ignore_errors=True))(shutil.rmtree)

    def outermost(self, advice: Function) -> Function:
        """Wrap `advice` so that it applies to the script's own call, and not to the calls nested in that."""

        def guarded(original: Function, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "busy", False):
                return original(*args, **kwargs)
            self._thread.busy = True
            try:
                return advice(original, *args, **kwargs)
            finally:
                self._thread.busy = False

        return guarded

    def shadow_path(self, path: Any) -> str | None:
        """Where `path` lies in the shadow. None for what all ranks share, and for what is not a path."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        real = self._real(path)
        if (real + os.sep).startswith(self.shared) or "__pycache__" in real:
            return None
        return self.root + real

    def to_read(self, path: Any) -> Any:
        shadowed = self.shadow_path(path)
        if shadowed is None:
            return path
        real = self._real(path)
        if os.path.lexists(shadowed) and not (os.path.isdir(shadowed) and os.path.isdir(real)):
            return shadowed
        return real if os.path.abspath(os.fsdecode(path)) != real else path

    def to_write(self, path: Any, keep_content: bool = False) -> Any:
        shadowed = self.shadow_path(path)
        if shadowed is None:
            return path
        os.makedirs(os.path.dirname(shadowed), exist_ok=True)
        if keep_content and not os.path.lexists(shadowed):
            with contextlib.suppress(OSError):
                shutil.copyfile(self._real(path), shadowed)
        return shadowed

    def _real(self, path: Any) -> str:
        """The absolute path outside the shadow.

        The script holds a path inside the shadow once it has entered or listed a folder there.
        """
        whole = os.path.abspath(os.fsdecode(path))
        return whole[len(self.root) :] if whole.startswith(self.root + os.sep) else whole

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # it chooses the path itself, and comes back through os.open
            self._thread.busy = False
        elif set(mode) & set("wxa+"):
            file = self.to_write(file, keep_content=not set(mode) & set("wx"))
        else:
            file = self.to_read(file)
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        path = _anchored(path, kwargs)
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            path = self.to_write(path, keep_content=not flags & (os.O_TRUNC | os.O_EXCL))
        else:
            path = self.to_read(path)
        return original(path, flags, *args, **kwargs)

    def _read(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.to_read(_anchored(path, kwargs)), *args, **kwargs)

    def _change(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        path = _anchored(path, kwargs)
        shadowed = self.shadow_path(path)
        if shadowed is None or os.path.lexists(shadowed):
            original(shadowed or path, *args, **kwargs)
        elif original.__name__ == "utime":  # Path.touch() creates the file only if this fails
            os.stat(path)

    def _mkdir(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        path = _anchored(path, kwargs)
        shadowed = self.shadow_path(path)
        if shadowed is None:
            original(path, *args, **kwargs)
        else:
            os.makedirs(shadowed, exist_ok=True)

    def _rename(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self.to_write(_anchored(src, kwargs, "src_dir_fd"), keep_content=True)
        target = self.to_write(_anchored(dst, kwargs, "dst_dir_fd"))
        if self.shadow_path(source) is None and self.shadow_path(target) is None:
            original(source, target)
        elif os.path.lexists(source):
            shutil.move(source, target)

    def _link(self, original: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if self.shadow_path(dst) is None:
            original(self.to_read(src), dst, *args, **kwargs)
            return
        # Never a hard link, nor a link to a real file: a write through either would leave the shadow.
        start = os.path.dirname(self._real(dst)) if original.__name__ == "symlink" else ""
        source = self.to_write(os.path.join(start, os.fsdecode(src)), keep_content=True)
        if os.path.exists(source):
            (os.symlink if start else shutil.copyfile)(source, self.to_write(dst))

    def _listdir(self, original: Function, path: Any = ".") -> list[Any]:
        return [entry.name for entry in self._scandir(os.scandir, path)]

    def _scandir(self, original: Function, path: Any = ".") -> Any:
        shadowed, source = self.shadow_path(path), self.to_read(path)
        if shadowed is None or source == shadowed or isinstance(path, bytes) or not os.path.isdir(shadowed):
            return original(source)
        return Listing({entry.name: entry for folder in (source, shadowed) for entry in original(folder)})


class Listing(contextlib.nullcontext):
    """Entries in the shape that `os.scandir` gives them."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(self)
        self._entries: Iterator[Any] = iter(entries.values())

    def close(self) -> None:
        self._entries = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)


def _anchored(path: Any, options: dict[str, Any], key: str = "dir_fd") -> Any:
    """Resolve `path` against its folder descriptor, which is removed from `options`."""
    descriptor = options.pop(key, None)
    if descriptor is None:
        return path
    return os.path.join(os.readlink(f"/proc/self/fd/{descriptor}"), os.fsdecode(path))
