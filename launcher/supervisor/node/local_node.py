"""This machine as a `Node`."""

import math
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from launcher import command
from launcher.checkpoints.autosaves import REQUEST, Request
from launcher.command.attempt_spec import AttemptSpec
from launcher.diagnosis import catalogue
from launcher.diagnosis.classes import FailureClass
from launcher.diagnosis.live import SILENT_DEATH, NodeEvidence, advice, examine
from launcher.diagnosis.result import Diagnosis
from launcher.run.plan import Plan
from launcher.shared.events import Event, LoneSave, ProbeSettings, ProbeWarning, of_type
from launcher.shared.fileio import write_atomically
from launcher.shared.positions import Call
from launcher.shared.variables import BEATS_VARIABLE
from launcher.supervisor.node import health, process_tree, step_tasks
from launcher.supervisor.node.interface import Check, Health, NodeState, Outcome
from launcher.supervisor.node.oom import OomWatch
from launcher.supervisor.node.output import Echo, OutputRelay, Stream, show_closing, tell_of_terminal
from launcher.supervisor.node.position_reader import PositionReader
from launcher.supervisor.node.rank_monitor import RankMonitor, Roster, gather_beats, work_of
from launcher.supervisor.node.warm_start import WarmStart
from launcher.supervisor.separate_trainings import may_train_apart, trainers
from launcher.supervisor.wakeup import Wakeup
from launcher.util.disk import FULL, has_room, is_on_nfs
from launcher.util.errors import UsageError

KINDS = ("out", "err")
VAGUE_CLASSES = ("none", "unknown", "network", "rendezvous", "native_crash")
DEADLOCK = 20.0  # seconds that a failed rank may take to exit
STILL = 2.0  # seconds without progress after which the processes themselves are looked at


class LocalNode:
    """Starts this machine's part of an attempt, watches its ranks, and diagnoses how they ended."""

    def __init__(self, plan: Plan, node: int, host: str, wakeup: Wakeup, echo: Echo) -> None:
        self.plan, self.node, self.host, self.wakeup, self.echo = plan, node, host, wakeup, echo
        self.warm_start = WarmStart(plan, node)
        self.trees: list[process_tree.ProcessTree] = []  # the command, in each task of the node
        self.relay: OutputRelay | None = None
        self.beats: str | None = None
        self.killed: list[psutil.Process] = []
        self.check: Check | None = None
        self.setup_line: Call | None = None  # while one runs

    def start(self, spec: AttemptSpec) -> None:
        self.folder = self.plan.folder.attempt(spec.number)
        self.invocation = command.render(self.plan, spec, self.node)
        with suppress(OSError):
            self.beats = tempfile.mkdtemp(
                prefix="launcher-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None
            )
            self.invocation.env[BEATS_VARIABLE] = self.beats
            tell_of_terminal(self.beats)
        for folder in spec.changed_folders:
            with suppress(OSError):  # or NFS goes on showing this node the old file for half a minute
                os.listdir(folder)
        self.memory = OomWatch()
        self.ranks: dict[int, RankMonitor] = {}
        self.roster = Roster(self.folder.node(self.node, "ranks"))
        self.positions = PositionReader(self.folder, self.node, self.host, self._processes)
        self.work, self.setup_line, self.killed = 0.0, None, []
        self.died: list[int] = []
        self.trees, self.relay = [], OutputRelay(self.echo, self.folder, is_first_node=self.node == 0)
        self.exit_code: int | None = None
        self.start_failure: Diagnosis | None = None
        self.sampled, self.stopped, self.restart_prepared = time.monotonic(), False, False

        warm = self.warm_start.start(self.invocation)
        self.why_cold = warm if isinstance(warm, str) else None
        argv, env = command.wrap_in_shell(self.plan, self.invocation) if isinstance(warm, str) else warm
        out, err = (self.folder.node(self.node, kind) for kind in KINDS)
        try:
            self._write_probe_settings(spec)
            self.request_autosave(Request())
            place = self.invocation.cwd, out, err, self.wakeup.set
            self.trees.append(process_tree.ProcessTree(argv, env, *place))
            for task in step_tasks.others() if self.plan.has_tasks else []:
                argv, env = command.wrap_in_shell(self.plan, self.invocation, task.environ)
                self.trees.append(process_tree.ProcessTree(argv, env, *place, task.start_reaper))
        except OSError as error:
            cls: FailureClass = "disk_full" if error.errno in FULL else "environment"
            cls = "node_failure" if isinstance(error, step_tasks.TaskGone) else cls
            self.start_failure = Diagnosis(cls, f"Cannot start: {error}", host=self.host, advice=advice(cls))
            self.exit_code = 1
        self._refresh()

    def _write_probe_settings(self, spec: AttemptSpec) -> None:
        plan = self.plan
        settings = ProbeSettings(
            number=spec.number,
            run_dir=plan.run_dir,
            keep=plan.rollback.keep,
            remedies=command.for_probe(plan, spec.remedies if spec.common is None else spec.common),
            staged={str(stage): remedies for stage, remedies in spec.staged.items()},
            resume_words=command.resume_words(plan, spec.checkpoint),
            nan_grace=plan.policy.nan_grace,
            # For half a minute after a rename, NFS shows other nodes the file that had the name before.
            replace=plan.nodes == 1 or not is_on_nfs(plan.folder.path),
            patterns=plan.recipe.checkpoints.patterns,
            kept_variables=None if plan.torchrun is None else [*plan.unset, *plan.env],
        )
        self.folder.path.mkdir(parents=True, exist_ok=True)
        if not self.folder.settings.exists():  # every node would write the same
            write_atomically(self.folder.settings, msgspec.json.encode(settings))

    def poll(self) -> NodeState:
        self._note_exits()
        self._refresh()
        self._note_deaths()
        if self.beats:
            tell_of_terminal(self.beats)  # whose window may have a new size
        ranks = [rank for rank in self.ranks.values() if rank.beat]
        if any(rank.beat and rank.beat.first_step_time for rank in ranks):
            self._prepare_restart()
        now = time.monotonic()
        if now - self.sampled > STILL:
            self.sampled = now
            self._sample(still=all(now - rank.moved > STILL for rank in ranks))
            self._sample_start_up(has_begun=bool(ranks))
        others = [each for rank in ranks[1:] for each in of_type(rank.notices, ProbeWarning)]
        return NodeState(
            exit_code=self.exit_code,
            failing=bool(self.exit_code) or any(map(self._is_deadlocked, ranks)),
            stopped=self.stopped,
            checkpoint_time=max((rank.checkpoint_time or 0.0 for rank in ranks), default=0.0) or None,
            checkpoint_events=sum(rank.checkpoint_events for rank in self.ranks.values()),
            notices=[*ranks[0].notices, *(each for each in others if not each.traceback)] if ranks else [],
            lone_saves=[
                event for rank in ranks if of_type(rank.lone_saves, LoneSave) for event in rank.lone_saves
            ],
            trainers=trainers(self._events()) if may_train_apart(self.plan) else [],
            ranks=[rank.poll() for rank in ranks],
            timeout=min(filter(None, (rank.timeout for rank in ranks)), default=None),
            answers=self.positions.answers(ranks, self.setup_line),
            is_watched=not ranks and bool(self.setup_line or self.folder.node(self.node, "stack").exists()),
            work=self.work,
            awaits_server=None if any(r.beat and r.beat.ticks for r in ranks) else self.warm_start.delay(),
        )

    def _note_exits(self) -> None:
        """The node's part of the attempt is over when one of its commands has failed, or all have ended."""
        codes = [tree.exit_code for tree in self.trees] if self.exit_code is None else []
        if failures := list(filter(None, codes)):
            # A signal is likelier to be the cause than a status, which may come from a lost peer.
            self.exit_code = min(failures, key=lambda code: 0 < code < 128)
        elif codes and None not in codes:
            self.exit_code = 0

    def _note_deaths(self) -> None:
        """Note the first ranks to have died. Whoever started them will soon end the others as silently."""
        self.died = self.died or [
            each.number for each in self.ranks.values() if each.has_died(self._processes)
        ]

    def _refresh(self) -> None:
        numbers = self.roster.ranks()
        for number in self.ranks.keys() - numbers:
            self.ranks[number].close()
        self.ranks = {
            number: self.ranks.get(number) or RankMonitor(number, self.folder) for number in numbers
        }
        for rank in self.ranks.values():
            rank.refresh()
        if self.relay:
            self.relay.streams = self._streams()

    def _events(self) -> list[Event]:
        return sorted((event for rank in self.ranks.values() for event in rank.events), key=lambda e: e.time)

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

    def _sample_start_up(self, has_begun: bool) -> None:
        processes, self.setup_line = [] if has_begun else self._processes(), None
        with suppress(OSError, psutil.Error):
            if processes and command.is_in_setup(processes[0].cmdline()):
                self.setup_line = "setup", 0, " ".join(processes[-1].cmdline()) if processes[1:] else "a line"
            # Whatever it prints may be the progress of a trainer that we cannot see.
            printed = (self.folder.node(self.node, kind).stat().st_size for kind in KINDS if processes)
            self.work = work_of(processes) + sum(printed)

    def _is_deadlocked(self, rank: RankMonitor) -> bool:
        """A rank that has failed can hang for ever in its process group's destructor."""
        patience = DEADLOCK if rank.ending == "failure" else 6 * DEADLOCK if rank.is_unwinding else math.inf
        if rank.poll().saving or time.monotonic() - rank.moved < patience:
            return False
        return self.plan.torchrun is not None or rank.process(self._processes()) is not None

    def _prepare_restart(self) -> None:
        """Do the slow parts of a restart ahead of any failure, once in each attempt."""
        if not self.restart_prepared:
            self.restart_prepared = True
            self._processes()  # so that the tree knows its ranks, should it lose its reaper
            self.warm_start.prepare(self.invocation)
            with suppress(UsageError):  # compiled now, and not between a failure and the restart
                catalogue.load(self.plan.signatures)

    def _processes(self) -> list[psutil.Process]:
        return [
            *(process for tree in self.trees for process in tree.processes()),
            *self.warm_start.processes(),
        ]

    def signal(self, number: int) -> None:
        # Straight to the ranks: torchrun dies of some signals, and gives the ranks little time on others.
        self._refresh()
        processes = self._processes()
        ranks = [process for rank in self.ranks.values() if (process := rank.process(processes))]
        process_tree.send(
            ranks or [process for tree in self.trees for process in tree.processes()[:1]], number
        )

    def request_autosave(self, request: Request) -> None:
        with suppress(OSError):  # in place, as the ranks hold the file open
            descriptor = os.open(self.folder.node(self.node, "request"), os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(REQUEST.pack(*request))

    def ask_positions(self, request: int, is_urgent: bool) -> None:
        self.positions.ask(request, is_urgent)

    def end(self) -> None:
        if self.trees:
            self._note_exits()
            if self.exit_code != 0:
                self._note_deaths()
                self._prepare_restart()
                self.killed = self._processes()
                process_tree.kill(self.killed)
            for tree in self.trees:
                tree.end(process_tree.KILL_TIMEOUT / (3 * len(self.trees) if self._survivor() else 1))
            self.why_cold = self.why_cold or self.warm_start.why_cold()
            self.warm_start.end()
            self.trees = []

    def _survivor(self) -> int | None:
        return next((process.pid for process in self.killed if process_tree.is_alive(process)), None)

    def check_health(self, check: Check) -> None:
        self.check = check

    def health(self) -> Health:
        output = self.folder.node(self.node, f"{self.check}-check")

        def is_interrupted() -> bool:
            return bool(self.wakeup.signals) or os.path.exists(self.plan.folder.stop)

        if self.check == "site":
            return health.ask_site(self.plan.node_check, Path(self.plan.cwd), output, is_interrupted)
        return health.ask_gpus(output, is_interrupted)

    def outcome(self) -> Outcome:
        self._refresh()
        events = self._events()
        beats = [rank.beat for rank in self.ranks.values() if rank.beat]
        diagnosis = self.start_failure
        unfinished = any(rank.beat and rank.ending != "exit" for rank in self.ranks.values())
        unwatched = not any(beat.first_step_time for beat in beats)  # only its log can show a NaN then
        if diagnosis is None and (self.exit_code != 0 or unfinished or unwatched):
            diagnosis = self._examine(events)
        if (
            diagnosis
            and self.exit_code != 0
            and (diagnosis.cls in VAGUE_CLASSES or diagnosis.summary.endswith(SILENT_DEATH))
            and not has_room(self.plan.folder.path)
        ):
            # The rank that met the full disk could not say so, as its log is on that disk.
            summary = f"The disk of {self.plan.run_dir} is full."
            diagnosis = Diagnosis("disk_full", summary, host=self.host, advice=advice("disk_full"))
        self._drop_beats()
        printouts = self.relay.finish(2.0) if self.relay else []
        may_have_failed = self.exit_code != 0 or self.plan.nodes > 1  # elsewhere, because these ranks left
        return Outcome(
            exit_code=self.exit_code,
            diagnosis=diagnosis,
            events=events,
            step=max((beat.step for beat in beats if beat.first_step_time), default=None),
            first_step_time=min((b.first_step_time for b in beats if b.first_step_time), default=None),
            why_cold=self.why_cold,
            positions=self.positions.final(list(self.ranks.values())) if may_have_failed else [],
            host=self.host,
            survivor=self._survivor(),
            printouts=printouts,
        )

    def _examine(self, events: list[Event]) -> Diagnosis | None:
        streams = [(rank, path) for rank, _, path in self._streams() if os.path.exists(path)]
        try:
            seen = NodeEvidence(self.host, self.exit_code, streams, events, self.memory.has_killed())
            return examine(replace(seen, signatures=self.plan.signatures, died=self.died))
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
        self.restart_prepared = True  # so that `end` starts no fork server
        self.end()
        self._drop_beats()
        self.warm_start.close()
        if self.relay:
            show_closing(self.relay.finish(30.0), None, self.echo)
