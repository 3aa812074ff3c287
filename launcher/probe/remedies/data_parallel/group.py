"""Connects several copies of a single-process script, and detects when they stop doing the same thing."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import pickle
import random
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist

from .pytrees import Fingerprint

if TYPE_CHECKING:
    from ...core import Probe

# A script that saw these might shard its loaders, or skip DataParallel, and so be another experiment.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID")
END = "the end of the script"


class RankGroup:
    """The process group of the script's copies, which is hidden from the script."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._nccl: Any = None

    def join(self) -> None:
        """Connects the ranks, and hides that from the script."""
        dist.init_process_group("gloo")
        for name in RANK_VARIABLES:
            os.environ.pop(name, None)
        dist.is_initialized = lambda: False
        dist.init_process_group = lambda *_, **__: self.give_up("the script starts its own process group")
        self._share_random_state()
        atexit.register(self._leave)

    def group(self, device: torch.device) -> Any:
        """The process group for tensors on `device`."""
        if device.type == "cuda" and self._nccl is None:
            self._nccl = dist.new_group(backend="nccl")
        return self._nccl if device.type == "cuda" else dist.group.WORLD

    def exchange(self, place: str, value: Any) -> list[Any]:
        """Gather `value` from every rank. Gives up unless all have come to the same `place` in the script."""
        arrivals = _all_gather((place, value), self.world)
        first = arrivals[0][0]
        if first == END:  # only rank 0's work counts, and that is done
            if place != END:
                _exit(0)
            return []
        for rank, (other, _) in enumerate(arrivals):
            if other != first:
                self.give_up(f"rank 0 came to {first}, but rank {rank} to {other}")
        return [value for _, value in arrivals]

    def agree(self, place: str, what: str, mine: Fingerprint) -> None:
        """Gives up unless all ranks hold the same `what`."""
        first, *others = self.exchange(place, mine)
        if not all(_alike(first, other) for other in others):
            self.give_up(f"the ranks' {what} differ")

    def give_up(self, reason: str) -> NoReturn:
        """Ends the attempt before a wrong update. Not an exception, which the script might swallow."""
        self.probe.unavailable("ddp", reason)
        print(f"DDP cannot stand in for DataParallel: {reason}", file=sys.stderr)
        _exit(1)

    def _share_random_state(self) -> None:
        # Rank 0's state rather than a seed of ours: the script may have seeded before it imported torch.
        generators: list[Any] = [(random.getstate, random.setstate), (torch.initial_seed, torch.manual_seed)]
        with contextlib.suppress(ImportError):
            import numpy

            generators.append((numpy.random.get_state, numpy.random.set_state))
        states = self.exchange("the start", [get() for get, _ in generators])[0]
        for (_, put), state in zip(generators, states):
            put(state)

    def _leave(self) -> None:
        if not hasattr(sys, "last_value"):  # an uncaught exception is the failure to report
            with contextlib.suppress(RuntimeError):
                self.exchange(END, None)


def _all_gather(value: Any, world: int) -> list[Any]:
    """Like torch's `all_gather_object`, which needs NumPy where the script may not."""
    mine = pickle.dumps(value)
    longest = torch.tensor([len(mine)], device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    buffers = [bytearray(mine.ljust(int(longest))) for _ in range(world + 1)]  # pickle ignores the padding
    sent, *received = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers)
    dist.all_gather(received, sent)
    return [pickle.loads(buffer) for buffer in buffers[1:]]


def _alike(one: Fingerprint, other: Fingerprint) -> bool:
    # Not bit for bit, because many GPU kernels add in no fixed order.
    close = functools.partial(math.isclose, rel_tol=1e-5)
    sums = zip(one.sums, other.sums)
    return one.outline == other.outline and all(close(a, b) or not math.isfinite(a + b) for a, b in sums)


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
