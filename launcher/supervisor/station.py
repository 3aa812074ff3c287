"""This machine as a `Node`: starts its part of an attempt, watches it, and gathers the evidence."""

import math
import os
import shutil
import tempfile
import time
from contextlib import suppress

import msgspec
import psutil

from launcher.config import command
from launcher.diagnosis import catalogue
from launcher.diagnosis.live import Scene, advice, examine
from launcher.diagnosis.model import Diagnosis
from launcher.errors import UsageError
from launcher.layout import write_atomically
from launcher.ledger.file import FULL
from launcher.plan import Plan
from launcher.supervisor import tree
from launcher.supervisor.bell import Bell
from launcher.supervisor.disk import fits, is_on_nfs
from launcher.supervisor.memory import MemoryWatch
from launcher.supervisor.messages import Event, Orders, Outcome, Pulse, of_kind
from launcher.supervisor.ranks import Rank, gather_beats, ranks_in
from launcher.supervisor.tail import Echo, Stream, Tail
from launcher.supervisor.warmth import Warmth
from launcher.traces import BEATS_VARIABLE, STACK_SIGNAL

KINDS = ("out", "err")
ECHOES = ("none", "unknown", "network", "rendezvous", "native_crash")
DEADLOCK = 20.0  # seconds that a failed rank may take to exit
STILL = 2.0  # seconds without progress after which the processes themselves are looked at


class Station:
    def __init__(self, plan: Plan, node: int, host: str, bell: Bell, echo: Echo) -> None:
        self.plan, self.node, self.host, self.bell, self.echo = plan, node, host, bell, echo
        self.warmth = Warmth(plan, node)
        self.tree: tree.Tree | None = None
        self.tail: Tail | None = None
        self.beats: str | None = None

    def start(self, orders: Orders) -> None:
        self.folder = self.plan.folder.attempt(orders.number)
        self.invocation = command.render(self.plan, orders, self.node)
        with suppress(OSError):
            self.beats = tempfile.mkdtemp(
                prefix="launcher-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None
            )
            self.invocation.env[BEATS_VARIABLE] = self.beats
        for folder in orders.changed:
            with suppress(OSError):  # or NFS goes on showing this node the old file for half a minute
                os.listdir(folder)
        self.memory = MemoryWatch()
        self.ranks: dict[int, Rank] = {}
        self.tree, self.tail = None, Tail(self.echo)
        self.exit_code: int | None = None
        self.refusal: Diagnosis | None = None
        self.sampled, self.stopped, self.warming = time.monotonic(), False, False

        warm = self.warmth.start(self.invocation)
        self.why_cold = warm if isinstance(warm, str) else None
        argv, env = command.enclose(self.plan, self.invocation) if isinstance(warm, str) else warm
        out, err = (self.folder.node(self.node, kind) for kind in KINDS)
        try:
            self._brief_probe(orders)
            self.tree = tree.Tree(argv, env, self.invocation.cwd, out, err, self.bell.ring)
        except OSError as error:
            cls = "disk_full" if error.errno in FULL else "environment"
            self.refusal = Diagnosis(cls, f"Cannot start: {error}", host=self.host, advice=advice(cls))
            self.exit_code = 1
        self._refresh()

    def _brief_probe(self, orders: Orders) -> None:
        settings = {
            "number": orders.number,
            "run_dir": self.plan.run_dir,
            "remedies": command.for_probe(
                self.plan, orders.remedies if orders.common is None else orders.common
            ),
            "staged": orders.staged,
            "resume_words": command.resume_words(self.plan, orders.checkpoint),
            "nan_grace": self.plan.policy.nan_grace,
            "keep": self.plan.rollback.keep,
            # For half a minute after a rename, NFS shows other nodes the file that had the name before.
            "replace": self.plan.nodes == 1 or not is_on_nfs(self.plan.folder.path),
            "layout": self.plan.recipe.checkpoints,
            "nproc": self.plan.nproc,
        }
        self.folder.path.mkdir(parents=True, exist_ok=True)
        if not self.folder.settings.exists():  # every node has the same to say
            write_atomically(self.folder.settings, msgspec.json.encode(settings))

    def pulse(self) -> Pulse:
        if self.tree:
            self.exit_code = self.tree.exit_code
        self._refresh()
        ranks = [rank for rank in self.ranks.values() if rank.beat]
        if any(rank.beat and rank.beat.first_step_time for rank in ranks):
            self._warm_up()
        now = time.monotonic()
        if now - self.sampled > STILL:
            self.sampled = now
            self._sample(still=all(now - rank.moved > STILL for rank in ranks))
        return Pulse(
            exit_code=self.exit_code,
            failing=bool(self.exit_code) or any(map(self._is_deadlocked, ranks)),
            stopped=self.stopped,
            checkpoint_time=max((rank.checkpoint_time or 0.0 for rank in ranks), default=0.0) or None,
            news=sum(rank.news for rank in self.ranks.values()),
            notices=list(ranks[0].notices) if ranks else [],
            lone_saves=[
                event
                for rank in ranks
                if of_kind([*rank.lone_saves], "lone_save")
                for event in rank.lone_saves
            ],
            ranks=[rank.pulse() for rank in ranks],
        )

    def _refresh(self) -> None:
        first = self.node * self.plan.nproc
        # Listing the folder finds the workers that a script spawns, but is too slow on many nodes.
        for number in (
            ranks_in(self.folder) if self.plan.nodes == 1 else range(first, first + self.plan.nproc)
        ):
            if number not in self.ranks:
                self.ranks[number] = Rank(number, self.folder)
            self.ranks[number].refresh()
        if self.tail:
            self.tail.streams = self._streams()

    def _streams(self) -> list[Stream]:
        own: list[Stream] = [(None, kind, self.folder.node(self.node, kind)) for kind in KINDS]
        return [*((rank, kind, self.folder.rank(rank, kind)) for rank in self.ranks for kind in KINDS), *own]

    def _sample(self, still: bool) -> None:
        self.memory.sample()
        self.stopped = False
        if still:
            processes = self._processes()
            for rank in self.ranks.values():
                rank.measure(processes)
            with suppress(psutil.Error):
                self.stopped = any(process.status() == psutil.STATUS_STOPPED for process in processes)

    def _is_deadlocked(self, rank: Rank) -> bool:
        """A rank that has failed can hang for ever in its process group's destructor."""
        patience = DEADLOCK if rank.ending == "failure" else 6 * DEADLOCK if rank.is_unwinding else math.inf
        if rank.pulse().saving or time.monotonic() - rank.moved < patience:
            return False
        return self.plan.torchrun is not None or rank.process(self._processes()) is not None

    def _warm_up(self) -> None:
        if not self.warming:
            self.warming = True
            self._processes()  # so that the tree knows its ranks, should it lose its warden
            self.warmth.prepare(self.invocation)
            with suppress(UsageError):  # compiled now, and not between a failure and the restart
                catalogue.load(self.plan.signatures)

    def _processes(self) -> list[psutil.Process]:
        return [*(self.tree.processes() if self.tree else []), *self.warmth.processes()]

    def signal(self, number: int) -> None:
        # Straight to the ranks: torchrun dies of some signals, and gives the ranks little time on others.
        self._refresh()
        processes = self._processes()
        ranks = [process for rank in self.ranks.values() if (process := rank.process(processes))]
        tree.send(ranks or processes[:1], number)

    def dump(self) -> None:
        for number in self.ranks:
            with suppress(OSError), self.folder.rank(number, "stack").open("r+b") as file:
                file.truncate()
        tree.send(self._processes(), STACK_SIGNAL)

    def stacks(self) -> dict[int, str]:
        """Empty for a rank that does not answer, as a suspended one cannot."""
        stacks: dict[int, str] = {}
        for _ in range(20):
            time.sleep(0.1)
            previous, stacks = stacks, {n: self._stack(n) for n, rank in self.ranks.items() if rank.beat}
            if stacks == previous and all(stacks.values()):
                break
        return stacks

    def _stack(self, rank: int) -> str:
        try:
            return self.folder.rank(rank, "stack").read_text(errors="replace").strip("\0")
        except OSError:
            return ""

    def end(self) -> None:
        if self.tree:
            self.exit_code = self.tree.exit_code
            if self.exit_code != 0:
                self._warm_up()
                tree.kill(self._processes())
            self.tree.end()
            self.why_cold = self.why_cold or self.warmth.why_cold()
            self.warmth.end()
            self.tree = None

    def outcome(self) -> Outcome:
        self._refresh()
        events = sorted((e for rank in self.ranks.values() for e in rank.events), key=lambda e: e["time"])
        beats = [rank.beat for rank in self.ranks.values() if rank.beat]
        diagnosis = self.refusal
        unfinished = any(rank.beat and rank.ending != "exit" for rank in self.ranks.values())
        unwatched = not any(beat.first_step_time for beat in beats)  # only its log can show a NaN then
        if diagnosis is None and (self.exit_code != 0 or unfinished or unwatched):
            diagnosis = self._examine(events)
        if diagnosis and self.exit_code != 0 and diagnosis.cls in ECHOES and not fits(self.plan.folder.path):
            # The rank that met the full disk could not say so, as its log is on that disk.
            summary = f"The disk of {self.plan.run_dir} is full."
            diagnosis = Diagnosis("disk_full", summary, host=self.host, advice=advice("disk_full"))
        self._drop_beats()
        if self.tail:
            self.tail.finish(2.0)
        return Outcome(
            exit_code=self.exit_code,
            diagnosis=diagnosis,
            events=events,
            step=max((beat.step for beat in beats if beat.first_step_time), default=None),
            first_step_time=min((b.first_step_time for b in beats if b.first_step_time), default=None),
            why_cold=self.why_cold,
        )

    def _examine(self, events: list[Event]) -> Diagnosis | None:
        streams = [(rank, path) for rank, _, path in self._streams() if os.path.exists(path)]
        try:
            return examine(
                Scene(self.host, self.exit_code, streams, events, self.memory.struck(), self.plan.signatures)
            )
        except Exception as error:  # a bug of ours must not cost the run its restart
            summary = f"The launcher failed at reading the logs: {type(error).__name__}: {error}"
            failure = Diagnosis("unknown", summary, host=self.host, advice=advice("unknown"))
            return failure if self.exit_code else None

    def _drop_beats(self) -> None:
        if self.beats:
            for rank in self.ranks.values():
                rank.close()
            gather_beats(self.folder, self.ranks)
            shutil.rmtree(self.beats, ignore_errors=True)
            self.beats = None

    def close(self) -> None:
        self.warming = True  # too late for that
        self.end()
        self._drop_beats()
        self.warmth.close()
        if self.tail:
            self.tail.finish(30.0)
