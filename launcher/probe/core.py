"""The `Probe` object, which holds the probe's state in one process and sends events to the supervisor."""

from __future__ import annotations

import json
import math
import os
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Iterator, NoReturn

from ..shared import events, jsonlines
from ..shared.events import Event, ProbeSettings
from ..shared.heartbeat import Heartbeat
from ..shared.paths import AttemptFolder, RunFolder
from . import imports
from .caught import CaughtErrors
from .divergence.nan_watch import NanWatch
from .epochs import EpochTracker
from .model.losses import Losses
from .model.replicas import Replicas
from .model.weights import Weights
from .patching import around
from .stages import Stages
from .steps import Steps

Callback = Callable[[], None]
_MOST_WRITTEN = 1000


class Probe:
    """The state that all of the probe's patches share. Each process has one.

    It does nothing until it is `active`, which it never is in a fork server. It writes events and a heartbeat
    only once the process has `claimed` a rank.
    """

    def __init__(self) -> None:
        self.active = False
        self.claimed = False
        self.joined = False  # it has been in a process group with other ranks
        self.is_fork = False  # it was forked from another process of this attempt
        self.found_torchrun = False  # a fork server had imported it, whether or not the script does
        self.failed = False  # the rank's failure is on record
        self.error: BaseException | None = None  # set while the moment `exception` is announced
        self.signalled = False  # the script has handled a signal, so its end may be no finish
        self.writes_are_void = False  # the script's files go to a shadow folder, during a fast-forward
        self.thread: int | None = None  # the id of the thread that trains, once there is one
        self.has_settings = False
        self._settings: ProbeSettings | None = None
        self.remedies: dict[str, Any] = {}
        self.folder = AttemptFolder(Path())
        self.rank = 0
        self.world = 1
        self.beat = Heartbeat()
        self.losses = Losses()
        self.weights = Weights()
        self.muted = threading.local()  # `on` while a thread's file operations are ours, not the script's
        self.stages = Stages(self)
        self.unsettled: list[Any] = []  # saves that count as complete once the script has gone on
        self.written: dict[str, int] = {}  # the latest files that the script has written, each with the step
        self.epochs = EpochTracker()
        self.unsupported: dict[str, str] = {}  # what cannot be done for this trainer, and why
        self._unsent: deque[Event] = deque(maxlen=10_000)
        self._sending = threading.RLock()  # a signal handler may emit while its thread is sending
        self._reported: set[tuple[type[Event], str]] = set()
        self._listeners: dict[str, list[Callback]] = {}
        self.steps = Steps(self)
        self.watch = NanWatch(self)
        self.replicas = Replicas(self)
        self.caught = CaughtErrors(self)

    def configure(self, settings: ProbeSettings) -> None:
        self.has_settings, self._settings, self.remedies = True, settings, settings.remedies

    @property
    def settings(self) -> ProbeSettings:
        """The attempt's settings. Raises if they could not be read, so that no folder is ever guessed."""
        if self._settings is None:
            raise LookupError("its settings could not be read")
        return self._settings

    @cached_property
    def run_folder(self) -> RunFolder:
        return RunFolder(os.path.realpath(self.settings.run_dir))

    @property
    def own_folders(self) -> list[Path]:
        """The folders that the probe writes to, and the file that it takes room from."""
        run = self.run_folder
        return [self.folder.path, run.attempts, run.kept, run.autosaves, run.reserve]

    @property
    def step(self) -> int:
        """Optimizer steps since the stage's start."""
        return self.beat.step

    @step.setter
    def step(self, step: int) -> None:
        self.beat.step = int(step)
        self.beat.publish()

    @property
    def has_unsent_events(self) -> bool:
        return bool(self._unsent)

    def emit(self, event: Event) -> None:
        """Record an event. It waits in memory while the process has no rank or the disk is full."""
        if self.active:
            event.time = event.time or time.time()
            self._unsent.append(event)
            self.send()

    def send(self) -> None:
        with self._sending:
            while self.claimed and self._unsent:
                event = self._unsent.popleft()
                event.rank, event.pid = self.rank, os.getpid()
                line = json.dumps(_plain(events.encode(event)), default=str)
                try:
                    jsonlines.append(self.folder.rank(self.rank, "events"), line.encode())
                except OSError:
                    self._unsent.appendleft(event)
                    return

    def applied(self, remedy: str) -> None:
        """Report that a remedy has taken effect. Like the reports below, it is sent only once."""
        if self._is_first(events.RemedyApplied, remedy):
            self.emit(events.RemedyApplied(remedy))

    def unavailable(self, remedy: str, reason: str) -> None:
        if self._is_first(events.RemedyUnavailable, remedy):
            self.emit(events.RemedyUnavailable(remedy, reason))

    def trains(self) -> None:
        if self._is_first(events.Trains):
            self.emit(events.Trains())

    def doubt(self, text: str) -> None:
        if self._is_first(events.Doubt, text):
            self.emit(events.Doubt(text))

    def fact(self, name: str) -> None:
        if self._is_first(events.Fact, name):
            self.emit(events.Fact(name))

    def _is_first(self, kind: type[Event], subject: str = "") -> bool:
        """True once for each kind and subject. Some callers run in every step, so repeats build no event."""
        if not self.active or (kind, subject) in self._reported:
            return False
        self._reported.add((kind, subject))
        return True

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Mark a save as under way. The supervisor never takes a rank for hung while it saves."""
        self.beat.saving += 1
        self.beat.tick()
        self.write_losses()
        try:
            yield
        finally:
            self.beat.saving -= 1
            self.beat.tick()

    @contextmanager
    def muting(self, on: bool = True) -> Iterator[None]:
        """Hide this thread's file operations from the checkpoint recorder, as they are the probe's own."""
        before, self.muted.on = getattr(self.muted, "on", False), on
        try:
            yield
        finally:
            self.muted.on = before

    def halt(self, reason: str) -> NoReturn:
        """End the rank. Not by an exception, which the script could catch, or answer with a save."""
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
            print(
                f"\n[launch] rank {self.rank} stops at step {self.step}: {reason}.",
                file=sys.stderr,
                flush=True,
            )
        self.failed = True
        os._exit(1)

    def note_written(self, path: str, step: int | None = None) -> None:
        if self.written.pop(path, None) is None and path.endswith((".csv", ".tsv")):
            with self.guard("noting a table"):
                import_module(".trackers.tables", __package__).note(self, path)
        self.written[path] = self.step if step is None else step
        if len(self.written) > _MOST_WRITTEN:
            del self.written[next(iter(self.written))]

    def write_losses(self) -> None:
        with self.guard("recording the loss"):
            self.losses.read()
            self.losses.write()

    def weights_finite(self) -> bool | None:
        """Whether the parameters in training are finite now; None before the first step."""
        with self.guard("checking the weights"):
            return self.weights.finite()
        return None

    def guard(self, what: str) -> _Guard:
        """A context manager that turns an error in the probe into a warning, so that it cannot fail a run.

        `what` completes "The probe failed at ...". Each such warning is given once.
        """
        return _Guard(self, what)

    def warn(self, what: str, error: Exception) -> None:
        text = f"The probe failed at {what}: {type(error).__name__}: {error}"
        if not self.active:
            with suppress(OSError):
                print(f"[launch] warning: {text}", file=sys.stderr)
        elif self._is_first(events.ProbeWarning, what):
            self.emit(events.ProbeWarning(text, traceback.format_exc()))

    def after_import(self, name: str, callback: Callable[[Any], object]) -> None:
        def guarded(module: Any) -> None:
            with self.guard(f"patching {name}"):
                callback(module)

        imports.after_import(name, guarded)

    def patch_method(self, module: str, cls: str, method: str, advice: Callable[..., Any]) -> None:
        """Patch a method with `patching.around`, once its module has been imported."""
        self.after_import(module, lambda found: around(getattr(found, cls, None), method, advice))

    def on(self, moment: str, callback: Callback) -> None:
        """Call `callback` at each of these moments.

        - `claim`: the process has become a rank. If it already is one, the callback is called now.
        - `batch`: a DataLoader has yielded a batch.
        - `backward`, `update`: before a backward pass or an optimizer step, unless `Steps` takes its fast
          path.
        - `dry forward`: a model has run in a fast-forward, with no backward pass to follow.
        - `compile`: torch.compile is first used.
        - `pause`: twice a second, on the background thread.
        - `exception`: `error` is leaving a rank's script, which may yet catch it.
        - `exit`: any process ends without having failed.
        - `end`: a rank ends without having failed.
        """
        self._listeners.setdefault(moment, []).append(callback)
        if moment == "claim" and self.claimed:
            callback()

    def announce(self, moment: str) -> None:
        """Call the callbacks that were registered for this moment with `on`."""
        for callback in self._listeners.get(moment, ()):
            with self.guard(f"its work on {moment}"):
                callback()

    def forked(self) -> None:
        """Reset the state in a forked child, such as a DataLoader worker, which is not the rank."""
        if self.claimed:
            self._unsent.clear()
            self._reported.clear()
        self.claimed = False
        self.is_fork = self.active
        self._sending = threading.RLock()
        self.beat.close()
        self.losses.forget()
        self.weights.forget()
        self.watch.trainings.latest = None
        self.stages.forget()


class _Guard:
    """The context manager behind `Probe.guard`.

    It is a class because `contextmanager` is slower. Code that runs in every step uses `try`, which is free.
    """

    def __init__(self, probe: Probe, what: str) -> None:
        self._probe = probe
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._probe.warn(self._what, error)
        return True


def _plain(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value
