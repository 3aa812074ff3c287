"""The records of the ledger. A field may be added, with a default; none is removed or changes meaning."""

from time import time as now
from typing import Any

from msgspec import Struct, field

from launcher.checkpoints.schema import Checkpoint
from launcher.diagnosis.result import Diagnosis
from launcher.policy.remedies import Remedies
from launcher.policy.resume_flags import Guess
from launcher.policy.rules import Decision
from launcher.run.states import State
from launcher.shared.omissions import DroppedUpdate, Sample

FORMAT = 1


class Record(Struct, tag_field="kind", kw_only=True):
    """A line of the ledger. Each subclass's `tag` is stored as its `kind`, and must never change."""

    time: float = field(default_factory=now)


class Opened(Record, tag="opened"):
    """The run was launched or resumed, which resets its limits on attempts. Holds no secrets."""

    name: str
    arguments: list[str]
    remedies: Remedies = {}  # from `apply=`
    swept: dict[str, str] = {}
    provenance: dict[str, Any] = {}
    format: int = FORMAT
    forbidden: list[str] = []  # remedies that its policy rules out
    fresh: bool = False  # it is another experiment than the last one in this folder
    rewind: int | None = None  # the step that the user has asked to go back to


class Submitted(Record, tag="submitted"):
    """SLURM has accepted the job."""

    job_id: str


class Detached(Record, tag="detached"):
    """The process that will supervise the run, where that is not the one that opened it."""

    pid: int
    process_start: float


class Started(Record, tag="started"):
    """A supervisor took the run over: once locally, once per allocation on SLURM."""

    hosts: list[str]  # the leader's first
    pid: int
    process_start: float  # tells the supervisor from a later process with its pid
    job_id: str | None = None


class Began(Record, tag="began"):
    """An attempt is about to start."""

    number: int
    remedies: Remedies = {}
    checkpoint: Checkpoint | None = None  # the one that it should load
    moved: list[str] = []  # what was put aside for that
    code: str | None = None  # a fingerprint of the user's code
    staged: dict[int, Remedies] = {}  # by stage: those of the remedies that are for it alone
    elsewhere: Remedies = {}  # what holds in their place for the other stages, from `apply=`
    guess: Guess | None = None  # how the probe is to tell the script to resume
    command: int = 0  # a checksum of the command, its vars and its environment, too short to give them away
    prefers_autosave: bool = False  # no guess is made, so that it starts over and fast-forwards

    def remedies_in(self, stage: int | None) -> Remedies:
        if stage is None:
            return self.remedies
        bound = {name for own in self.staged.values() for name in own}
        common = {name: value for name, value in self.remedies.items() if name not in bound}
        return common | self.elsewhere | self.staged.get(stage, {})


class Resumed(Record, tag="resumed"):
    """Where a stage of the attempt really stood before its first update."""

    number: int
    stage: int  # counts the models that the run has trained: folds, trials, pretraining and fine-tuning
    how: str  # fresh, resumed, weights_only, continued or unplaced
    step: int = 0
    path: str | None = None  # the file that it loaded


class FastForwarding(Record, tag="fast_forwarding"):
    """A stage runs dry from the step that its script began at, to land on an autosave."""

    number: int
    stage: int
    origin: int
    target: int


class Landed(Record, tag="landed"):
    """The stage has gone on from that autosave, and every rank has verified its state."""

    number: int
    stage: int
    step: int
    difference: str | None = None  # why the resume is not exact


class Finished(Record, tag="finished"):
    """An attempt is over."""

    number: int
    diagnosis: Diagnosis | None = None  # None: it did not fail
    step: int | None = None
    loss: float | None = None  # the last finite one
    onset: int | None = None  # the step at which the loss began to climb
    first_step_time: float | None = None
    checkpoint: Checkpoint | None = None  # the newest healthy one
    resumed: bool | None = None  # whether it went on from a checkpoint; None: there was none, or not known
    applied: list[str] = []  # the remedies that were confirmed to have taken effect
    unavailable: dict[str, str] = {}  # remedies that cannot work for this trainer, with the reason
    watched: bool = False  # whether the probe saw the weights
    start: str = "cold"  # or warm
    why_cold: str | None = None
    stage: int | None = None  # in which it ended
    origin: int | None = None  # the step at which it entered that stage
    further: bool | None = False  # it began beyond every earlier attempt; None: it may have, unseen
    doubts: list[str] = []  # about its result
    idle: list[str] = []  # the remedies that should have taken effect, and did not
    collapse_onset: int | None = None  # the step after which its loss rose, and stayed up
    # How its guess went: confirmed, open, wrong, or skips (wrong for a mid-epoch file). None: it tried none.
    guess: str | None = None
    autosave: int = 0  # the step of the newest autosave that its stage can go on from
    refused: bool = False  # it failed only because it could not go on from an autosave
    dropped: list[DroppedUpdate] = []  # by the remedy `drop_bad_updates`
    skipped: list[Sample] = []  # by the remedy `skip_bad_samples`
    ranks: int | None = None  # how many trained together, where SLURM settled that


class Collapsed(Record, tag="collapsed"):
    """The loss has risen and stays up, while the attempt goes on."""

    text: str | None  # None: it has come down again
    onset: int | None = None  # the last step that looked sound


class Decided(Record, tag="decided"):
    """The policy has answered a failure."""

    decision: Decision


class Requeued(Record, tag="requeued"):
    """The job goes back to the scheduler's queue."""

    excluded: list[str] = []


class Noted(Record, tag="noted"):
    """Something to tell the user."""

    text: str
    warning: bool = False
    doubt: bool = False  # about the result, whatever later attempts do


class Ended(Record, tag="ended"):
    """The run is over."""

    state: State  # succeeded, failed or cancelled
    reason: str
    exit_code: int


AnyRecord = (
    Opened
    | Submitted
    | Detached
    | Started
    | Began
    | Resumed
    | FastForwarding
    | Landed
    | Finished
    | Collapsed
    | Decided
    | Requeued
    | Noted
    | Ended
)


class Progress(Struct):
    """Not in the ledger: `progress.json`, which the leader rewrites every few seconds."""

    time: float
    attempt: int
    step: int | None = None
    total: int | None = None
    loss: float | None = None
    speed: float | None = None  # steps per second
    checkpoint_time: float | None = None
    landing: int | None = None  # during a fast-forward: the step that it leads to
