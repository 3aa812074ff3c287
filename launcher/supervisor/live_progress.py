"""Reports a running attempt to the user: its step, loss and speed, and the probe's warnings."""

import re
import time
from collections import deque
from contextlib import suppress

import msgspec

from launcher.run.plan import Plan
from launcher.run.records import Progress
from launcher.shared.events import Abilities, AutosaveHindered, Doubt, ProbeWarning, RemedyUnavailable
from launcher.shared.fileio import write_atomically
from launcher.supervisor.node.interface import NodeState
from launcher.supervisor.run_log import RunLog

ABILITIES = {"nan_watch": "NaN watch", "lr_scale": "LR cut", "fp32": "fp32"}
FILE_INTERVAL = 2.0
LINE_BYTES = 4096


class LiveProgress:
    """Works out the progress from rank 0's heartbeat and, with a recipe, from the lines that it prints."""

    def __init__(self, plan: Plan, log: RunLog) -> None:
        self.plan, self.log = plan, log
        self._pattern = re.compile(plan.recipe.progress) if plan.recipe.progress else None
        self._printed = b""
        self._steps: deque[tuple[float, int]] = deque(maxlen=60)
        self._attempt = 0
        self._written = 0.0
        self._landing: int | None = None
        self._checkpoint_time: float | None = None

    def echo(self, rank: int | None, kind: str, data: bytes) -> None:
        """Pass on the trainer's output, and keep its end to look for a progress line in."""
        if self._pattern and not rank:
            self._printed = (self._printed + data[-LINE_BYTES:])[-LINE_BYTES:]
        self.log.listener.output(rank, kind, data)

    def publish(self, attempt: int, state: NodeState) -> None:
        """Pass on what is new. `state` is the first node's."""
        if attempt != self._attempt:
            self._attempt, self._printed = attempt, b""
            self._steps.clear()
        for event in state.notices:
            match event:
                case Doubt():
                    self.log.doubt(event.text)
                case ProbeWarning():
                    self.log.note(event.text, warning=True)
                case RemedyUnavailable():
                    self.log.note(f"{event.remedy} cannot be applied: {event.reason}", warning=True)
                case AutosaveHindered():
                    text = f"The script cannot be fast-forwarded past step {event.step:,}, as {event.reason}."
                    self.log.note(f"{text} An autosave helps only from its own next checkpoint on.")
                case Abilities():
                    self.log.note(self._abilities(event))
        if state.checkpoint_time:
            self._checkpoint_time = state.checkpoint_time
            self.log.note("rollback is available: the script saves checkpoints that the launcher can see")
        progress = self._progress(attempt, state)
        self.log.listener.progress(progress)
        if progress.time - self._written > FILE_INTERVAL:
            self._written = progress.time
            with suppress(OSError):
                write_atomically(self.plan.folder.progress, msgspec.json.encode(progress))

    def _progress(self, attempt: int, state: NodeState) -> Progress:
        progress = Progress(time.time(), attempt, checkpoint_time=self._checkpoint_time)
        printed = self._read_line()
        progress.step, progress.total = (
            int(printed[key]) if key in printed else None for key in ("step", "total")
        )
        progress.loss = printed.get("loss")
        if state.ranks and (rank := state.ranks[0]).training:
            # A trainer's own line may count batches within an epoch, so its total goes with its own step.
            if rank.total or progress.total is None:
                progress.step, progress.total = rank.step, rank.total
            progress.loss = progress.loss if rank.loss is None else rank.loss
            if rank.autosave.landing:
                progress.step, progress.loss, progress.landing = rank.step, None, rank.autosave.landing
        if progress.landing != self._landing:  # dry steps have a speed of their own
            self._landing = progress.landing
            self._steps.clear()
        if progress.step is not None:
            self._steps.append((progress.time, progress.step))
            since, first = self._steps[0]
            if progress.step > first and progress.time > since:
                progress.speed = (progress.step - first) / (progress.time - since)
        return progress

    def printed_position(self) -> tuple[int, int] | None:
        """The step and the total in the latest progress line."""
        printed = self._read_line()
        return (int(printed["step"]), int(printed["total"])) if {"step", "total"} <= printed.keys() else None

    def _read_line(self) -> dict[str, float]:
        """The numbers in the latest progress line, for a recipe that describes one."""
        matches = (
            list(self._pattern.finditer(self._printed.decode(errors="replace"))) if self._pattern else []
        )
        numbers = {}
        for key, text in (matches[-1].groupdict() if matches else {}).items():
            with suppress(TypeError, ValueError):
                if abs(number := float(text)) < float("inf"):
                    numbers[key] = number
        return numbers

    def _abilities(self, event: Abilities) -> str:
        lacking = {key: why for key, why in event.unavailable.items() if key not in self.plan.recipe.remedies}
        available = [name for key, name in ABILITIES.items() if key not in lacking]
        autosaves = self.plan.autosave.every != "never" and lacking.pop("autosave", None) is None
        available += ["autosave", "rollback"] if autosaves else ["rollback once it saves a checkpoint"]
        text = f"available for this trainer: {', '.join(available)}"
        return "".join([text, *(f"; no {ABILITIES.get(key, key)}: {why}" for key, why in lacking.items())])
