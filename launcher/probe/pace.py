"""Times the part of a step in which a rank waits for no gradients: from an update to the next backward pass.

All ranks take equally long for a whole step, so only that part shows which one holds the others up.
"""

from __future__ import annotations

import sys
import time
from statistics import median
from typing import TYPE_CHECKING, Any

from ..shared.events import Paced
from .model.tensors import capturing
from .patching import around

if TYPE_CHECKING:
    from .core import Probe

WARM_UP, EARLY_STEPS = 4, 64  # each step between these is timed, and after them one in `EVERY`
EVERY = 17  # a prime, so that logging or saving at every tenth step is rarely what is timed
MOST_MARKS = 9
SAMPLES = 8  # in one report
INTERVAL = 60.0  # seconds between the later reports


class Pace:
    """Marks the moments in a step at which the rank's own work begins and ends, and then the step's end.

    On a GPU the marks are CUDA events, which are read a step or more later.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._marks: list[Any] = []
        self._is_at_work = self._is_complete = False
        self._events: list[Any] = []  # never freed, as that would abort a forked worker
        self._samples: list[tuple[float, float]] = []
        self._due = 0.0

    def install(self, torch: Any) -> None:
        def sync_buffers(original: Any, model: Any) -> None:
            self._pause()
            original(model)
            self._pause()

        def hide() -> None:
            torch._dynamo.eval_frame.skip_code(sync_buffers.__code__)
            self._pause = torch._dynamo.disable(self._pause)  # type: ignore[method-assign]

        # Ranks also wait for each other here, before the forward pass of a model that has buffers.
        around(torch.nn.parallel.DistributedDataParallel, "_sync_buffers", sync_buffers)
        self._probe.on("compile", hide)

    def before_backward(self) -> None:
        self._pause()
        self._is_at_work = False

    def after_step(self, count: int) -> None:
        if self._marks:
            self._finish(count)
        is_due = count < EARLY_STEPS or (not count % EVERY and time.monotonic() >= self._due)
        if is_due and count >= WARM_UP and not self._marks:
            self._is_at_work, self._is_complete = True, False
            self._mark()

    def _pause(self) -> None:
        if self._is_at_work:
            with self._probe.guard("timing a step"):
                self._mark()

    def _mark(self) -> None:
        cuda = sys.modules["torch"].cuda
        if capturing() or len(self._marks) == MOST_MARKS:  # an evaluation has come between
            self._marks, self._is_at_work = [], False
        elif cuda.is_initialized():
            self._events = self._events or [cuda.Event(enable_timing=True) for _ in range(MOST_MARKS)]
            self._marks.append(self._events[len(self._marks)])
            self._marks[-1].record(cuda.current_stream(self._events[0].device))  # events keep to one device
        else:
            self._marks.append(time.perf_counter())

    def _finish(self, count: int) -> None:
        if not self._is_complete:
            self._is_at_work, self._is_complete = False, True
            self._mark()
        marks = self._marks
        if len(marks) < 3 or not len(marks) % 2 or len(set(map(type, marks))) > 1:
            self._marks = []
        elif isinstance(marks[0], float):
            self._note(count, [mark - marks[0] for mark in marks])
        elif not capturing() and all(mark.query() for mark in marks):
            self._note(count, [marks[0].elapsed_time(mark) / 1000 for mark in marks])

    def _note(self, count: int, seconds: list[float]) -> None:
        self._marks = []
        self._samples.append((sum(seconds[1:-1:2]) - sum(seconds[:-1:2]), seconds[-1]))
        if len(self._samples) == SAMPLES:
            self._probe.emit(Paced(self._probe.step, *map(median, zip(*self._samples))))
            self._samples, self._due = [], time.monotonic() + INTERVAL * (count > EARLY_STEPS)
