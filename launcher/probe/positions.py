"""Writes down the rank's position when the supervisor asks, when it raises, and when it leaves its group.

The background thread answers a request. Unlike a signal, that is safe while the rank is healthy and running.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any, Iterable

from ..shared.fileio import write_atomically
from ..shared.positions import Call, Collective, Position
from . import ranks
from .core import Probe
from .passes import passes_of
from .patching import around_everywhere

_LATEST = 16  # entries of the flight recorder, besides each group's oldest pending one
_GLANCES, _GLANCE = 8, 0.013  # further looks at the stack, and the seconds between them


def install(torch: Any, probe: Probe) -> None:
    reporter = _Reporter(torch, probe)

    def init_process_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with probe.guard("preparing for a hang"):
            reporter.joined()
        return result

    def destroy_process_group(original: Any, group: Any = None) -> Any:
        if group in (None, torch.distributed.group.WORLD) and sys.exc_info()[1] is None:
            with probe.guard("noting where it ends"):
                reporter.leave(sys._getframe())
        return original(group)

    probe.on("pause", reporter.answer)
    probe.on("exception", reporter.raised)
    probe.on("end", lambda: reporter.leave(None))
    if torch.distributed.is_available():
        around_everywhere(torch.distributed.distributed_c10d, "init_process_group", init_process_group)
        around_everywhere(torch.distributed.distributed_c10d, "destroy_process_group", destroy_process_group)


class _Reporter:
    def __init__(self, torch: Any, probe: Probe) -> None:
        self._torch, self._probe = torch, probe
        self._answered = 0
        self._left: Position | None = None

    def joined(self) -> None:
        self._left = None
        if self._probe.claimed and self._probe.joined:
            with suppress(OSError):
                self._probe.folder.rank(self._probe.rank, "position").unlink()
            passes_of(self._probe).follow(self._torch)
            # gloo aborts the process when collectives differ in size, and only this tells the line.
            if "gloo" in str(self._torch.distributed.get_backend()) and not faulthandler.is_enabled():
                faulthandler.enable(2)

    def answer(self) -> None:
        probe, request = self._probe, 0
        with suppress(OSError):  # the number is the file's size, as that is the cheapest to look at
            request = probe.folder.node(ranks.node(), "asks").stat().st_size
        if request > self._answered and not probe.failed:
            self._answered = request
            self._write(self._left or self._live_position())

    def _live_position(self) -> Position:
        thread = self._probe.thread or threading.main_thread().ident or 0
        position = self._position(_frames(sys._current_frames().get(thread)))
        for _ in range(_GLANCES):
            time.sleep(_GLANCE)
            position.moves |= _calls(_frames(sys._current_frames().get(thread))) != position.stack
        with suppress(AttributeError, OSError):
            if thread in sys._current_frames():  # the clock of a thread that has ended is undefined
                position.thread_time = time.clock_gettime(time.pthread_getcpuclockid(thread))
        return position

    def raised(self) -> None:
        error = self._probe.error
        if error is not None and error.__traceback__ is not None and not self._left:
            position = self._position(reversed(list(traceback.walk_tb(error.__traceback__))))
            position.has_raised = True
            self._write(position)

    def leave(self, frame: FrameType | None) -> None:
        if self._probe.claimed and self._probe.joined and not self._left:
            self._left = self._position(_frames(frame))
            self._left.has_left = True
            self._write(self._left)

    def _position(self, walk: Iterable[tuple[FrameType, int]]) -> Position:
        probe, frames, passes = self._probe, list(walk), passes_of(self._probe)
        stack = _calls(frames)
        # Reading the recorder queries CUDA events, which would break the capture of a graph.
        may_capture = any("torch/cuda/graphs" in path or "cudagraph" in path for path, _, _ in stack)
        return Position(
            probe.rank,
            os.getpid(),
            step=probe.step,
            ticks=probe.beat.ticks,
            backwards=probe.epochs.backward_passes,
            stack=stack,
            collectives=_collectives(self._torch) if probe.joined and not may_capture else [],
            evaluates=any(_is_ddp_evaluation(frame) for frame, _ in frames),
            shortest_pass=passes.shortest,
            longest_pass=passes.longest,
        )

    def _write(self, position: Position) -> None:
        position.request = self._answered
        with suppress(OSError), self._probe.muting():
            write_atomically(self._probe.folder.rank(self._probe.rank, "position"), position.encode())


def _frames(frame: FrameType | None) -> Iterable[tuple[FrameType, int]]:
    return traceback.walk_stack(frame) if frame else ()


def _calls(frames: Iterable[tuple[FrameType, int]]) -> list[Call]:
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]


def _is_ddp_evaluation(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name != "forward" or not code.co_filename.endswith("nn/parallel/distributed.py"):
        return False
    return not getattr(getattr(frame.f_locals.get("self"), "module", None), "training", True)


def _collectives(torch: Any) -> list[Collective]:
    """The flight recorder's latest entries. NCCL has a recorder of its own, and old versions have none."""
    found: list[Collective] = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        # After a CUDA error the dump raises it again.
        with suppress(AttributeError, KeyError, RuntimeError, TypeError):
            dump = getattr(torch._C._distributed_c10d, name)(True, False, False)  # without stack traces
            entries = [_collective(entry) for entry in pickle.loads(dump)["entries"]]
            # One that a CUDA graph has captured is never retired, but later ones of its group are.
            done = {each.group: each.number for each in entries if not (each.is_pending or each.is_pairwise)}
            for each in entries:
                each.is_pending &= each.is_pairwise or each.number >= done.get(each.group, 0)
            older = reversed(entries[:-_LATEST])
            found += [*{each.group: each for each in older if each.is_pending}.values(), *entries[-_LATEST:]]
    return found


def _collective(entry: dict[str, Any]) -> Collective:
    backend, _, name = entry["profiling_name"].partition(":")
    return Collective(
        backend=backend,
        group=entry["process_group"][0],
        number=entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
        name=name,
        sizes=entry["input_sizes"],
        is_pending=not entry["retired"] and entry["state"] != "completed",
        is_pairwise=entry["is_p2p"],
        of_backward=entry.get("thread_name", "").startswith("pt_autograd"),
    )
