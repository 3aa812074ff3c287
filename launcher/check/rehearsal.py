"""Supervises a script through a short night: a preemption, a restart, a NaN and a rollback.

The supervisor is the real one. The `Director` is its scheduler and its listener, so nothing is notified.
"""

import json
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launcher import command
from launcher.check.observations import Confinement, Observations
from launcher.checkpoints.catalog import Catalog
from launcher.checkpoints.restore import restart
from launcher.policy import remedies
from launcher.run import provenance
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import AnyRecord, Began, Decided, Opened, Progress
from launcher.run.redaction import Redactor
from launcher.run.replay import Run
from launcher.shared import jsonlines
from launcher.shared.events import AutosaveStopped, Event, ProbeWarning, SignalHandled, decode_all, of_type
from launcher.shared.loss_curve import read_losses
from launcher.shared.paths import AttemptFolder
from launcher.shared.rehearsal import CUE_FILE, ORDERS_FILE, POISONED_FILE, Orders
from launcher.supervisor.loop import supervise
from launcher.supervisor.scheduler import Interruption, Scheduler
from launcher.supervisor.wakeup import Wakeup

STEPS_AFTER_A_RESTART = 4  # in which its landing is verified, and a guessed flag confirmed
STEPS_TO_NOTICE = 100  # that the NaN watch is given
OUTPUT_BYTES, OUTPUT_LINES = 8000, 12
_AT_ONCE = Interruption("cancelled", signal.SIGTERM, grace=0.0, summary="the check is over")


@dataclass
class Timing:
    deadline: float  # by `time.monotonic`
    patience: float  # seconds of training in which to wait for a checkpoint of the script's
    latest_step: int = 0  # for the interruption, where the script is known to end soon


class Director(Scheduler):
    """Gives each attempt its orders, and interrupts it on its cue."""

    can_requeue = True

    def __init__(self, plan: Plan, timing: Timing, tell: Callable[[str], None]) -> None:
        super().__init__()
        self.plan, self.timing, self.tell = plan, timing, tell
        self.number, self.printed = 0, b""
        self.interrupted: int | None = None
        self.poisoned: int | None = None
        self.is_out_of_time = False
        self.struck: dict[int, float] = {}  # by attempt: when it got its NaN, or was ended
        self._interruption: Interruption | None = None

    def _file(self, name: str) -> Path:
        return self.plan.folder.attempt(self.number).path / name

    def interruption(self, signals: list[int]) -> Interruption | None:
        if self.poisoned is None and self._file(POISONED_FILE).exists():
            self.poisoned = self.number
            self.struck[self.number] = self._file(POISONED_FILE).stat().st_mtime
        if signals or self._interruption is _AT_ONCE:
            return _AT_ONCE
        if time.monotonic() > self.timing.deadline:
            self.is_out_of_time, self._interruption = True, _AT_ONCE
        elif self._file(CUE_FILE).exists() and self.interrupted:
            self._interruption = _AT_ONCE
        elif self._file(CUE_FILE).exists():
            self.tell(f"it trains; interrupting it with {self.plan.stop_signal}, as for a preemption")
            left = min(2 * self.plan.grace, self.timing.deadline - time.monotonic())
            self.interrupted, self._interruption = (
                self.number,
                Interruption("preempted", signal.SIGTERM, left),
            )
            self._file(CUE_FILE).unlink()
        if self._interruption is _AT_ONCE:
            self.struck.setdefault(self.number, time.time())
        return self._interruption

    def requeue(self, exclude: str | None, memory_scale: float) -> str | None:
        self._interruption = None
        return None

    def record(self, record: AnyRecord, run: Run) -> None:
        if isinstance(record, Began):
            self.number, self.printed = record.number, b""
            self._file(ORDERS_FILE).parent.mkdir(parents=True, exist_ok=True)
            self._file(ORDERS_FILE).write_text(json.dumps(self._orders()))
        elif isinstance(record, Decided) and record.decision.action != "stop":
            if self.number == self.interrupted:
                self._interruption = None
                self.tell("restarting it, to see where it goes on; then its weights are set to NaN")
            elif self.number == self.poisoned:
                self.tell("it was stopped for the NaN; rolling it back")
            elif run.last and run.last.diagnosis:
                self.tell(f"{run.last.diagnosis.summary.rstrip('.')}; trying again, as a real run would")

    def _orders(self) -> Orders:
        if not self.interrupted:
            return Orders(cue_step=self.timing.latest_step, cue_seconds=self.timing.patience)
        if self.poisoned:
            return Orders(cue_step=STEPS_AFTER_A_RESTART)
        unnoticed = STEPS_AFTER_A_RESTART + self.plan.policy.nan_grace + STEPS_TO_NOTICE
        return Orders(cue_step=unnoticed, poison_step=STEPS_AFTER_A_RESTART)

    def output(self, rank: int | None, kind: str, data: bytes) -> None:
        self.printed = (self.printed + data)[-OUTPUT_BYTES:]

    def progress(self, progress: Progress) -> None:
        pass

    def close(self, exit_code: int = 0) -> None:
        pass


def rehearse(
    plan: Plan, confinement: Confinement, timing: Timing, tell: Callable[[str], None]
) -> Observations:
    """To be called in a sandbox."""
    plan = _open(plan)
    director, wakeup = Director(plan, timing, tell), Wakeup()
    while not (run := read_run(plan.folder)).ended:  # each turn is one job of a cluster
        supervise(plan, director, lambda _: director, wakeup)
    folders = {each.number: plan.folder.attempt(each.number) for each in run.attempts}
    first = restart.trained(Catalog(plan.folder.kept.resolve()))[:1]
    printed = Redactor(plan).text(director.printed.decode(errors="replace"))
    return Observations(
        run,
        confinement,
        events={number: _events(folder, director.struck.get(number)) for number, folder in folders.items()},
        has_losses=any(read_losses(folder.curve, slice(1)) for folder in folders.values()),
        inherited=first[0].start.loaded if first and first[0].start.restored else [],
        interrupted=director.interrupted,
        poisoned=director.poisoned,
        is_out_of_time=director.is_out_of_time,
        output=[line for line in printed.splitlines() if line.strip()][-OUTPUT_LINES:],
    )


def _events(folder: AttemptFolder, struck: float | None) -> list[Event]:
    """Without the complaints of a rank whose peers the check had ended already."""
    events = decode_all(line for path in folder.path.glob("rank-*.events") for line in jsonlines.read(path))
    end = min([struck or math.inf, *(each.time for each in of_type(events, SignalHandled))])
    complaints = ProbeWarning, AutosaveStopped
    return [each for each in events if each.time < end or not isinstance(each, complaints)]


def _open(plan: Plan) -> Plan:
    os.makedirs(plan.folder.attempts, exist_ok=True)
    plan = provenance.snapshot(plan) if plan.snapshot else plan
    plan.save()
    command.copy_probe(plan)
    Ledger(plan.folder).write(
        Opened(plan.name, [], remedies.parse(plan.apply), forbidden=plan.policy.forbidden())
    )
    return plan
