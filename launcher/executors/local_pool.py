"""Runs a sweep's elements side by side on this machine, each under a supervisor process of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

from launcher.command import opening
from launcher.command.share import Share
from launcher.config.parallelism import Demand, Schedule
from launcher.executors.local_turn import Turn
from launcher.run.ledger import Ledger, read_run
from launcher.run.records import Ended, Requeued
from launcher.slurm import allocation
from launcher.supervisor.scheduler import Scheduler
from launcher.supervisor.wakeup import Wakeup
from launcher.util.tail import Tail
from launcher.util.terminal import Terminal, say
from launcher.util.units import counted

_SUPERVISOR = "launcher.executors.local_element"
_TICK = 0.1


class Element:
    """A running element: its supervisor, and the log in which that writes its messages."""

    def __init__(self, turn: Turn, share: Share, root: str) -> None:
        self.turn, self.share, plan = turn, share, turn.plan
        self.label = os.path.relpath(plan.run_dir, root)
        self._opening = {line for text in opening(plan) for line in text.split("\n")}
        self._unfinished = b""
        told = json.dumps([share.devices, share.variables])
        with open(os.open(plan.folder.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as log:
            self._log = Tail(plan.folder.log, os.fstat(log.fileno()).st_size)
            # Never a fork: a sweeper's process may have threads, and torch. In a session of its own, it gets
            # each Ctrl-C once, from us.
            self.process = subprocess.Popen(
                [sys.executable, "-m", _SUPERVISOR, plan.run_dir, told, os.getcwd()],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=log,
                cwd=plan.folder.attempts,  # where no module of the user's can pass for one of ours
                start_new_session=True,
            )

    def send(self, signals: list[int]) -> None:
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.write(bytes(signals))

    def relay(self) -> None:
        """Repeat its new messages under its label, but for the opening ones, much the same for all."""
        *lines, self._unfinished = b"".join([self._unfinished, *self._log.catch_up()]).split(b"\n")
        for line in lines:
            text = line.decode(errors="replace").removeprefix("[launch] ")
            if text.strip() and text not in self._opening and not text.startswith("ranks: "):
                say(f"{self.label}: {text}")

    def close(self) -> None:
        """Wait for the supervisor. If it is still running, this kills it."""
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()


class Pool:
    """Starts each element as soon as there is room, and hands its GPUs or cores on when it has ended."""

    def __init__(self, turns: list[Turn], schedule: Schedule, root: str, is_watched: bool) -> None:
        self._waiting = list(zip(turns, schedule.demands, strict=True))
        self._limit, self._root, self._is_watched = schedule.limit, root, is_watched
        self._running: list[Element] = []
        self._codes: list[int] = []
        self._wakeup = Wakeup()
        self._passed_on = 0  # how many of the signals

    def run(self) -> int:
        """Returns the worst exit status, or that of the signal that stopped the sweep."""
        warnings = (signal.SIGUSR1, signal.SIGUSR2) if allocation.job_id() else ()
        self._wakeup.listen(*Scheduler.signals, *warnings)
        with closing(Terminal()) as terminal:
            try:
                self._start_more()
                while self._running:
                    terminal.show(self._tally())
                    self._wakeup.wait(_TICK)
                    self._pass_signals_on()
                    if self._collect():
                        self._start_more()
            finally:
                for element in self._running:
                    element.close()
        self._pass_signals_on()
        signals = self._wakeup.signals
        return 128 + signals[0] if signals and max(self._codes) > 128 else max(self._codes)

    def _tally(self) -> str:
        return f"{len(self._running)} running, {len(self._waiting)} waiting, {len(self._codes)} ended"

    def _start_more(self) -> None:
        full: set[Demand] = set()
        for entry in list(self._waiting):
            turn, demand = entry
            if len(self._running) >= self._limit or self._wakeup.signals:
                return
            if demand in full or not (share := demand.take(each.share for each in self._running)):
                full.add(demand)
                continue
            self._waiting.remove(entry)
            if (deadline := turn.plan.limits.deadline) and deadline < time.time():
                turn.cancel(128 + signal.SIGTERM, "limits.deadline came before its turn")
            if (code := turn.forfeited()) is not None:
                self._codes.append(code)
                continue
            try:
                self._running.append(Element(turn, share, self._root))
            except OSError as error:
                self._fail(turn, f"its supervisor could not be started: {error.strerror}")

    def _pass_signals_on(self) -> None:
        if new := self._wakeup.signals[self._passed_on :]:
            if self._running and not self._passed_on and new[0] == signal.SIGINT:
                say(f"Stopping {counted(len(self._running), 'run')}, with time to save. Ctrl-C again kills.")
            self._passed_on += len(new)
            self._cancel_waiting(128 + new[0])
            for element in self._running:
                element.send(new)

    def _cancel_waiting(self, code: int) -> None:
        for turn, _ in self._waiting:
            turn.cancel(code)
            self._codes.append(code)
        self._waiting.clear()

    def _collect(self) -> bool:
        """Relay new messages, and take the results of ended elements. Returns whether there were any."""
        ended = [element for element in self._running if element.process.poll() is not None]
        for element in self._running if self._is_watched else ():
            element.relay()
        for element in ended:
            self._running.remove(element)
            element.close()
            self._conclude(element.turn, element.process.returncode)
        return bool(ended)

    def _conclude(self, turn: Turn, status: int) -> None:
        run = read_run(turn.plan.folder)
        if (code := turn.forfeited()) is not None:
            self._codes.append(code)
        elif run.records and isinstance(run.records[-1], Requeued):  # SLURM is taking the whole job back
            self._codes.append(128 + signal.SIGTERM)
            self._cancel_waiting(128 + signal.SIGTERM)
        elif run.state == "running":  # it shows as lost, like any run whose supervisor was killed
            self._codes.append(1)
            say(f"The supervisor of {turn.plan.run_dir} is gone (status {status}).", "red")
        elif self._wakeup.signals:
            turn.cancel(128 + self._wakeup.signals[0])
            self._codes.append(128 + self._wakeup.signals[0])
        else:
            self._fail(turn, f"its supervisor ended with status {status} before the run began")

    def _fail(self, turn: Turn, reason: str) -> None:
        Ledger(turn.plan.folder).write(Ended("failed", reason, 1))
        self._codes.append(1)
        say(f"{turn.plan.run_dir} failed: {reason}.", "red")
