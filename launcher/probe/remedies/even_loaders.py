"""The remedy `even_loaders`: a pass over a training loader ends on all ranks when it ends on one.

The ranks agree before each batch, which also works for a loader without a length. A shuffled loader's `len`
becomes the shortest too, or each rank would derive a learning rate schedule of its own from it.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ..core import Probe
from ..passes import passes_of
from ..patching import around

_PATIENCE = timedelta(seconds=60)  # for the other ranks to make the same loader


def install(torch: Any, probe: Probe) -> None:
    distributed = torch.distributed

    def goes_on(has_batch: bool) -> bool:
        # A collective from a prefetching thread would get in the way of the script's own.
        if not (probe.claimed and distributed.is_initialized() and threading.get_ident() == probe.thread):
            return has_batch
        device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
        flag = torch.tensor([has_batch], dtype=torch.int32, device=device)
        distributed.all_reduce(flag, distributed.ReduceOp.MIN)
        all_have = bool(flag.cpu().numpy()[0])  # not `item`, which a fast-forward answers from its tape
        if has_batch and not all_have:
            probe.applied("even_loaders")
        return all_have

    passes_of(probe).goes_on = goes_on
    lengths = _Lengths(torch, probe)
    around(torch.utils.data.DataLoader, "__init__", lengths.construct)
    around(torch.utils.data.DataLoader, "__len__", lengths.shortest)


class _Lengths:
    """Exchanges the lengths of shuffled loaders through the store, so that no rank has to call `len`."""

    def __init__(self, torch: Any, probe: Probe) -> None:
        self._torch, self._probe = torch, probe
        self._made: Counter[str] = Counter()  # by the line that makes them
        self._keys: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()
        self._lone: set[str] = set()  # the lines that not every rank runs

    @property
    def _store(self) -> Any:
        return self._torch.distributed.distributed_c10d._get_default_store()

    def construct(self, original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        sampler = getattr(loader.batch_sampler, "sampler", None)
        is_random = isinstance(sampler, self._torch.utils.data.RandomSampler)
        if (is_random or getattr(sampler, "shuffle", False)) and self._torch.distributed.is_initialized():
            with self._probe.guard("comparing the loaders' lengths"), suppress(TypeError):
                caller = sys._getframe(2)
                line = f"{caller.f_code.co_filename.rpartition('/')[2]}:{caller.f_lineno}"
                self._made[line] += 1
                self._store.set(_key(line, self._made[line], self._probe.rank), str(len(loader)))
                self._keys[loader] = line, self._made[line]

    def shortest(self, original: Any, loader: Any) -> int:
        own: int = original(loader)
        line, number = self._keys.get(loader, ("", 0))
        if (
            not (line and self._probe.claimed and self._torch.distributed.is_initialized())
            or line in self._lone
        ):
            return own
        keys = [_key(line, number, rank) for rank in range(self._probe.world)]
        try:
            self._store.wait(keys, _PATIENCE)
        except RuntimeError:
            self._lone.add(line)
            return own
        return min(own, *(int(self._store.get(key)) for key in keys))


def _key(line: str, number: int, rank: int) -> str:
    return f"launcher/loader/{line}/{number}/{rank}"
