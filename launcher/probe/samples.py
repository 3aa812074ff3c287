"""Finds the samples at fault when a DataLoader fails to read a batch, in the process that tried to.

It is imported only then. The batch is read again, sample by sample, with the random state put back after.
"""

from __future__ import annotations

import bisect
import errno
import operator
import os
import re
import sys
import traceback
from contextlib import suppress
from typing import Any, Iterator, NamedTuple

from ..shared.omissions import Sample
from . import call_stack
from .autosave import randomness

# The classes, or base classes, of what decoders raise. `error` is OpenCV's, zlib's and struct's.
_OF_READING = {
    *("OSError", "EOFError", "ValueError", "AssertionError", "RuntimeError", "SyntaxError", "error"),
    *("UnpicklingError", "BadZipFile", "TarError", "DECORDError", "DecompressionBombError", "FFmpegError"),
}
_OF_OTHER_THINGS = (NotImplementedError, RecursionError, ConnectionError, TimeoutError)
_OF_THE_FILE = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EACCES, errno.EINVAL, errno.ELOOP)
_OF_THE_MACHINE = re.compile(
    "CUDA|out of memory|allocate|shared memory|timed out|open files|Input/output", re.I
)
_LISTS = ("samples", "imgs")  # of paths, or of tuples that begin with one, as in torchvision
_MOST_FAILURES = 101  # in one batch; more than any cap


class Findings(NamedTuple):
    """What a second reading has shown."""

    samples: list[Sample]  # those that failed again
    are_damaged: bool  # they failed as bad files do, while others can be read
    size: int  # of the data set
    batch: list[Any] | None = None  # in a list: the batch, with readable samples in place of those
    is_borrowed: bool = False  # the replacement is from outside the batch


def examine(error: BaseException, with_batch: bool) -> Findings | None:
    """None if the error did not come from reading the samples of a map-style data set."""
    fetch = _fetch_variables(error)
    if not fetch or "data" in fetch:  # with `data`, it came from collating them
        return None
    fetcher, asked = fetch["self"], fetch["possibly_batched_index"]
    own = {
        name: value for name, value in _attributes(fetcher.dataset) if randomness.is_generator(type(value))
    }
    generators = {**randomness.global_generators(), **own}
    before = randomness.states(generators)
    try:
        return _read_again(fetcher, list(asked) if fetcher.auto_collation else [asked], error, with_batch)
    finally:
        randomness.set_states(generators, before)


def _fetch_variables(error: BaseException) -> dict[str, Any] | None:
    """The variables of the outermost fetch that the error has left, as a sample may have its own loader."""
    fetcher = sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "fetch" and type(frame.f_locals.get("self")) is fetcher:
            return dict(frame.f_locals)
    return None


def _read_again(fetcher: Any, indexes: list[Any], first: BaseException, with_batch: bool) -> Findings | None:
    if not _is_of_reading(first) and isinstance(first, (OSError, RuntimeError, MemoryError)):
        return None  # the storage or the machine is in trouble, and each further try may take long
    samples, is_bad, are_of_reading = [], [], True
    for index in indexes:
        error = _error_of(fetcher, index)
        is_bad.append(error is not None)
        if error is not None:
            samples.append(_describe(fetcher.dataset, index, error))
            are_of_reading &= _is_of_reading(error)
            if len(samples) == _MOST_FAILURES or not are_of_reading:
                break
    if not samples:
        return None
    size = len(fetcher.dataset) if hasattr(fetcher.dataset, "__len__") else 0
    own = [index for index, bad in zip(indexes, is_bad) if not bad]
    others = (each for each in _elsewhere(indexes[0], size) if _error_of(fetcher, each) is None)
    spares = own or ([next(others, None)] if are_of_reading else [None])
    found = Findings(samples, are_of_reading and spares[0] is not None, size, is_borrowed=not own)
    if not (found.are_damaged and with_batch and len(is_bad) == len(indexes)):
        return found
    turns = iter(spares * len(samples))
    mended = [next(turns) if bad else index for index, bad in zip(indexes, is_bad)]
    with suppress(Exception):
        return found._replace(batch=[fetcher.fetch(mended if fetcher.auto_collation else mended[0])])
    return found


def _error_of(fetcher: Any, index: Any) -> Exception | None:
    try:
        if fetcher.auto_collation and getattr(fetcher.dataset, "__getitems__", None):
            fetcher.dataset.__getitems__([index])
        else:
            fetcher.dataset[index]
    except Exception as error:
        return error
    return None


def _is_of_reading(error: BaseException) -> bool:
    if isinstance(error, _OF_OTHER_THINGS) or _OF_THE_MACHINE.search(re.sub(r"\S*/\S*\.\w+", "", str(error))):
        return False
    if isinstance(error, OSError) and error.errno not in _OF_THE_FILE:
        return False
    return any(kind.__name__ in _OF_READING for kind in type(error).__mro__)


def _elsewhere(index: Any, size: int) -> list[int]:
    """A few other indexes, the nearest first."""
    number = _plain(index)
    if isinstance(number, str) or not size:
        return []
    return [(number + distance) % size for distance in (1, size // 7, size // 3, size // 2)]


def _plain(index: Any) -> int | str:
    try:
        return operator.index(index)
    except TypeError:
        return repr(index)[:100]


def _layers(dataset: Any, index: Any) -> Iterator[tuple[Any, Any]]:
    """The data set and the index, and then those within each Subset and ConcatDataset."""
    data = sys.modules["torch"].utils.data
    yield dataset, index
    with suppress(Exception):  # a subclass may give its attributes another meaning
        if isinstance(dataset, data.Subset):
            yield from _layers(dataset.dataset, dataset.indices[index])
        elif isinstance(dataset, data.ConcatDataset):
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            yield from _layers(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])


def _attributes(dataset: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """The attributes of a data set and of those that it wraps, each under a name of its own."""
    for name, value in call_stack.fields(dataset, 1000):
        yield f"{id(dataset)}.{name}", value
        inner = {"dataset": [value], "datasets": value}.get(name)
        for each in inner if depth and isinstance(inner, list) else ():
            yield from _attributes(each, depth - 1)


def _describe(outer: Any, asked: Any, error: Exception) -> Sample:
    *_, (dataset, index) = _layers(outer, asked)
    file = _path(getattr(error, "filename", None)) or _file_in_use(error) or _listed_file(dataset, index)
    first_line = str(error).strip().partition("\n")[0][:200]
    text = f"{type(error).__name__}: {first_line}"
    return Sample(type(dataset).__name__, _plain(index), file, text, _plain(asked))


def _path(value: Any) -> str | None:
    is_name = isinstance(value, os.PathLike) or (isinstance(value, str) and 0 < len(value) < 4096)
    return os.fsdecode(value) if is_name else None


def _file_in_use(error: Exception) -> str | None:
    """The file that the innermost function to hold any was working on, unless it held several."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))[1:]):
        paths: set[str] = set()
        for value in frame.f_locals.values():
            with suppress(Exception):
                is_open = hasattr(type(value), "__exit__")  # a file, an image or an archive
                names = (getattr(value, each, None) for each in ("name", "filename") if is_open)
                paths.update(path for path in map(_path, (value, *names)) if path and os.path.isfile(path))
        if paths:
            return paths.pop() if len(paths) == 1 else None
    return None


def _listed_file(dataset: Any, index: Any) -> str | None:
    for name in _LISTS:
        with suppress(Exception):
            entry = getattr(dataset, name)[index]
            path = _path(entry[0] if isinstance(entry, (tuple, list)) else entry)
            if path and len(getattr(dataset, name)) == len(dataset) and os.path.splitext(path)[1]:
                return path
    return None
