"""The lines of a ledger. A field may be added, with a default; none is removed or changes meaning."""

from time import time as now
from typing import Any

from msgspec import Struct, field

from launcher.checkpoints.model import Checkpoint
from launcher.diagnosis.model import Diagnosis
from launcher.policy.model import Decision
from launcher.remedies import Remedies

FORMAT = 1


class Record(Struct, tag_field="kind", tag=str.lower, kw_only=True):
    time: float = field(default_factory=now)


class Opened(Record):
    """The run was launched, or launched again with a fresh budget. Holds no secrets."""

    name: str
    arguments: list[str]
    remedies: Remedies = {}  # from `apply=`
    swept: dict[str, str] = {}
    provenance: dict[str, Any] = {}
    format: int = FORMAT


class Submitted(Record):
    job_id: str


class Detached(Record):
    """The process that will supervise the run, where that is not the one that opened it."""

    pid: int
    process_start: float


class Started(Record):
    """A supervisor took the run over: once locally, once per allocation on SLURM."""

    hosts: list[str]  # the leader's first
    pid: int
    process_start: float  # tells the supervisor from a later process with its pid
    job_id: str | None = None


class Began(Record):
    """An attempt is about to start."""

    number: int
    remedies: Remedies = {}
    checkpoint: Checkpoint | None = None  # the one that it should load
    moved: list[str] = []  # what was put aside for that
    code: str | None = None  # a fingerprint of the user's code


class Finished(Record):
    """An attempt is over."""

    number: int
    diagnosis: Diagnosis | None = None  # None: it did not fail
    step: int | None = None
    loss: float | None = None  # the last finite one
    onset: int | None = None  # the step at which the loss began to climb
    first_step_time: float | None = None
    checkpoint: Checkpoint | None = None  # the newest healthy one
    resumed: bool | None = None  # whether it loaded the chosen checkpoint; None: none, or not known
    applied: list[str] = []  # the remedies that were confirmed to have taken effect
    unavailable: dict[str, str] = {}  # remedies that cannot work for this trainer, with the reason
    watched: bool = False  # whether the probe saw the weights
    start: str = "cold"  # or warm
    why_cold: str | None = None


class Decided(Record):
    decision: Decision


class Requeued(Record):
    """The job goes back to the scheduler's queue."""

    excluded: list[str] = []


class Noted(Record):
    text: str
    warning: bool = False


class Ended(Record):
    state: str  # succeeded, failed or cancelled
    reason: str
    exit_code: int


AnyRecord = Opened | Submitted | Detached | Started | Began | Finished | Decided | Requeued | Noted | Ended


class Progress(Struct):
    """Not in the ledger: `progress.json`, which the leader rewrites every few seconds."""

    time: float
    attempt: int
    step: int | None = None
    total: int | None = None
    loss: float | None = None
    speed: float | None = None  # steps per second
    checkpoint_time: float | None = None
