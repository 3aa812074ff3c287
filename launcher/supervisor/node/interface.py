"""The `Node` interface, and the plain data that it returns, which may cross the network."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from launcher.checkpoints.autosaves import Request
from launcher.command.attempt_spec import AttemptSpec
from launcher.diagnosis.result import Diagnosis
from launcher.shared.events import Event
from launcher.shared.positions import Position
from launcher.supervisor.echo.printouts import Printout


@dataclass
class AutosaveState:
    """Where a rank stands with its autosaves."""

    cost: float | None = None  # the seconds that one takes; None while the rank cannot make any
    stopped: str | None = None  # why it has stopped making them
    request: int = 0  # the latest one that it has answered
    is_late: bool = False  # it was past that request's step
    failure: str | None = None  # why its latest autosave was left out
    count: int = 0  # of those that it has completed
    fast_forwards: list[Event] = field(default_factory=list)  # their starts and their landings
    landing: int | None = None  # during one: the step that it leads to


class Pace(NamedTuple):
    """A rank's latest report of its time in a step: see the event `Paced`."""

    step: int
    own: float
    whole: float


@dataclass
class RankState:
    """A rank's progress at one moment."""

    rank: int
    step: int
    ticks: int  # grows with every sign of progress
    saving: bool = False
    training: bool = False  # between its first step and the end of its script
    loss: float | None = None
    total: int | None = None
    work: float = 0.0  # grows with the CPU time and the I/O of the rank and its children
    autosave: AutosaveState = field(default_factory=AutosaveState)
    pace: Pace | None = None


@dataclass
class Answers:
    """The positions of a node's ranks, in answer to one request."""

    request: int
    positions: list[Position]


@dataclass
class NodeState:
    """A node at one moment of an attempt."""

    exit_code: int | None = None  # of its command; None while that runs
    failing: bool = False  # a rank has died or given up, whether or not the command has ended
    lost: bool = False  # the node does not answer
    stopped: bool = False  # a process is suspended, by SIGSTOP for one
    checkpoint_time: float | None = None
    checkpoint_events: int = 0  # how many stages its ranks have begun, and files they have saved
    notices: list[Event] = field(default_factory=list)  # the first rank's abilities, and all warnings
    # Saves made outside a process group, and the starts of the processes that made them.
    lone_saves: list[Event] = field(default_factory=list)
    trainers: list[Event] = field(default_factory=list)  # where the nodes might train apart
    ranks: list[RankState] = field(default_factory=list)
    timeout: float | None = None  # the shortest one of its ranks' process groups, in seconds
    answers: Answers | None = None
    # Until it has a rank: whether a `setup` line or the probe runs, and the work of all its processes.
    is_watched: bool = False
    work: float = 0.0
    awaits_server: str | None = None  # what to say of a wait for the fork server


@dataclass
class Outcome:
    """What a node knows once an attempt is over."""

    exit_code: int | None = None  # None: it was ended by the supervisor
    diagnosis: Diagnosis | None = None
    events: list[Event] = field(default_factory=list)
    step: int | None = None
    first_step_time: float | None = None
    why_cold: str | None = None  # None: it started warm
    positions: list[Position] = field(default_factory=list)  # of the ranks that left, raised or aborted
    host: str = ""
    survivor: int | None = None  # a process that SIGKILL has not ended
    printouts: list[Printout] = field(default_factory=list)  # the tracebacks in its output


Check = Literal["gpus", "site"]


@dataclass
class Health:
    """The result of a `Check`."""

    fault: str | None = None  # why the node is sick
    remarks: list[str] = field(default_factory=list)


class Node(Protocol):
    """A machine that runs its part of an attempt. Only `outcome` and `health` wait for it to answer."""

    host: str

    def start(self, spec: AttemptSpec) -> None: ...

    def poll(self) -> NodeState: ...

    def signal(self, number: int) -> None:
        """Pass a signal to the trainer."""

    def request_autosave(self, request: Request) -> None: ...

    def ask_positions(self, request: int, is_urgent: bool) -> None:
        """Ask every rank where it stands. A later `poll` has the answers."""

    def end(self) -> None:
        """End whatever is left of the attempt."""

    def outcome(self) -> Outcome: ...

    def check_health(self, check: Check) -> None:
        """Ask for a check, after an attempt. `health` gives the result."""

    def health(self) -> Health: ...
