"""The probe's interface: the settings that the supervisor gives it, and the events that it reports.

Settings are the attempt's `probe.json`, and events are the lines of `rank-N.events`. A supervisor may read
the events of an older release, so a `kind` or a field is never renamed, and a new field needs a default.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Iterable, TypeVar


@dataclass
class ProbeSettings:
    """What the probe needs to know about one attempt."""

    number: int  # the attempt's number
    run_dir: str
    keep: int  # older checkpoints to keep
    remedies: dict[str, Any] = field(default_factory=dict)  # the remedies to apply in every stage
    staged: dict[str, dict[str, Any]] = field(default_factory=dict)  # further remedies, by stage number
    resume_words: list[str] = field(default_factory=list)  # the arguments that `resume_args` has added
    nan_grace: int = 0  # steps in which the script may mend non-finite weights by itself
    replace: bool = True  # whether a save may be written elsewhere and renamed into place
    patterns: list[str] = field(default_factory=list)  # a recipe's globs of checkpoints
    # Under our torchrun a rank gets SLURM's variables, except for these, which the user has set or unset.
    kept_variables: list[str] | None = None

    @classmethod
    def read(cls, path: Path) -> ProbeSettings:
        """Unknown keys are ignored. Raises if the file is missing, is not JSON, or lacks a required key."""
        stored = json.loads(path.read_bytes())
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})


class Event:
    """Something that the probe saw. The probe fills in the time, the rank and the pid when it reports one."""

    kind: ClassVar[str]
    time: float = 0.0  # seconds since the epoch
    rank: int = 0
    pid: int = 0

    @property
    def process(self) -> tuple[int, int]:
        """The rank and the pid. Several processes may have one rank in turn, as in a shell script's loop."""
        return self.rank, self.pid


@dataclass
class RankStarted(Event):
    """A process has become a rank."""

    kind = "start"
    world: int = 1
    worker: bool = False  # `multiprocessing` has started it
    daemon: bool = False  # it is a daemon process, like the workers of a pool
    node: int = 0


@dataclass
class JoinedGroup(Event):
    """The rank has called `init_process_group`."""

    kind = "joined"
    world: int


@dataclass
class GroupMade(Event):
    """The rank has a process group, whose collectives time out after this long."""

    kind = "group"
    seconds: float


@dataclass
class TrainingLoader(Event):
    """A loader feeds training, and the script has asked for its length."""

    kind = "loader"
    label: str
    length: int


@dataclass
class Paced(Event):
    """The time that the rank took for its own work in a step, as a median of the steps up to this one."""

    kind = "pace"
    step: int
    own: float  # seconds that it did not spend waiting for other ranks
    whole: float  # seconds for the whole step


@dataclass
class Trains(Event):
    """The process trains something, with or without an optimizer."""

    kind = "trains"


@dataclass
class StageBegan(Event):
    """A stage is about to take its first update, from this verified step."""

    kind = "stage"
    number: int
    step: int


@dataclass
class ResumeOptions(Event):
    """The ways in which the stage that has just begun might be told to resume. It holds no values."""

    kind = "resume_options"
    segment: str
    stage: int
    options: list[dict[str, Any]]  # of the script's parser; see `policy.resume_flags.Option`
    call: dict[str, Any] | None = None  # the call of a library's `fit` or `train` that it runs in
    by_guess: bool = False  # this process has resumed by a guess


@dataclass
class TrainingCallEnded(Event):
    """A library's `fit` or `train` has returned."""

    kind = "call_ended"
    number: int  # counts the process's calls


@dataclass
class ModelBegan(Event):
    """A new optimizer has begun to train."""

    kind = "model"
    number: int
    step: int
    maximizes: bool


@dataclass
class Abilities(Event):
    """Which of the NaN watch, the learning-rate cut and fp32 work for this trainer."""

    kind = "abilities"
    available: list[str]
    unavailable: dict[str, str]  # the reason for each


@dataclass
class RemedyApplied(Event):
    """A remedy has taken effect."""

    kind = "applied"
    remedy: str


@dataclass
class RemedyUnavailable(Event):
    """A remedy that is in force cannot work for this trainer."""

    kind = "unavailable"
    remedy: str
    reason: str


@dataclass
class UpdateDropped(Event):
    """The remedy `drop_bad_updates` has left out this step's update."""

    kind = "dropped"
    stage: int
    step: int
    by_scaler: bool = False  # a loss scaler skipped it, and the remedy mended this rank's running statistics


@dataclass
class SampleSkipped(Event):
    """The remedy `skip_bad_samples` has put another sample in this one's place."""

    kind = "sample_skipped"
    sample: dict[str, Any]  # an `omissions.Sample`


@dataclass
class SampleUnreadable(Event):
    """A DataLoader raises an error over this sample."""

    kind = "sample_unreadable"
    sample: dict[str, Any]  # an `omissions.Sample`
    is_damaged: bool  # it fails as a bad file does, while other samples can be read
    obstacle: str | None = None  # why it must not be skipped
    is_final: bool = False  # the remedy is in force, and no restart can get it past the obstacle


@dataclass
class Fact(Event):
    """Something about the trainer that a ladder's `when` can ask for, such as `half_precision`."""

    kind = "fact"
    name: str


@dataclass
class ProbeWarning(Event):
    """A warning for the user. It has a traceback if the probe itself has failed."""

    kind = "warning"
    text: str
    traceback: str | None = None


@dataclass
class Doubt(Event):
    """A warning that stays with the run's result."""

    kind = "doubt"
    text: str


@dataclass
class CheckpointSaved(Event):
    """A checkpoint file is complete. The checkpoint journal has the details."""

    kind = "saved"
    path: str
    step: int


@dataclass
class LoneSave(Event):
    """A process that is in no process group has saved its model."""

    kind = "lone_save"
    path: str
    step: int
    weights: list[Any]  # fingerprints; none where processes share the weights in memory


@dataclass
class AutosaveReady(Event):
    """The rank can autosave the stage that it has begun."""

    kind = "autosave_ready"
    size: int  # the bytes that all ranks will write for one, as far as its first step shows
    seconds: float  # the time that it took to find that out


@dataclass
class AutosaveStopped(Event):
    """The rank makes no more autosaves of its stage."""

    kind = "autosave_stopped"
    reason: str | None  # None: the stage is over


@dataclass
class AutosaveHindered(Event):
    """The script has done something at this step that no fast-forward can get past."""

    kind = "autosave_hindered"
    step: int
    reason: str


@dataclass
class Autosaved(Event):
    """The rank's part of an autosave is complete, or there is a reason why it is not."""

    kind = "autosaved"
    request: int  # the number of the request that this answers, or 0
    step: int
    seconds: float  # for which training stood still
    failure: str | None = None
    is_late: bool = False  # the rank was past the request's step when it saw it


@dataclass
class FastForwardBegan(Event):
    """The rank runs its script dry from `step`, to land on the autosave of step `target`."""

    kind = "fast_forward"
    stage: int
    step: int
    target: int


@dataclass
class LandingVerified(Event):
    """The rank has put an autosave's state back, and the next step has confirmed it."""

    kind = "landed"
    stage: int
    step: int
    difference: str | None = None  # why that step was not the recorded one, bit for bit


@dataclass
class LandingRefused(Event):
    """The probe is ending the rank, because it doubts the fast-forward or its landing."""

    kind = "refused"
    reason: str
    damaged: bool = False  # the fault lies with the autosave's files, and not with the script


@dataclass
class ReplicaSample(Event):
    """Checksums of a rank's weights, to be compared with the other ranks' at the same step."""

    kind = "replica"
    segment: str
    shapes: int  # a checksum of the parameters' shapes
    group: int | None  # a checksum of the ranks in DDP's process group; None without DDP
    step: int | None  # None at the end of training
    weights: list[Any]
    untouched: bool | None = None  # at the end: nothing has been loaded into them since the last step


@dataclass
class NonFinite(Event):
    """The probe is ending the rank, because its model is not finite or no longer updated."""

    kind = "nonfinite"
    step: int
    what: str
    since: int | None = None  # the last update, where a loss scaler has skipped all later ones


@dataclass
class LossesFailed(Event):
    """The rank's model is not finite, and its own losses have not been since this step."""

    kind = "losses_failed"
    step: int


@dataclass
class NanClue(Event):
    """Evidence on what has made a stage's model non-finite."""

    kind = "nan_clue"
    stage: int
    # `loss` or `gradient`: a batch's was not finite. `model`: dropping an update would not have helped.
    source: str


@dataclass
class ModelDiverged(Event):
    """A model is not finite, but the script was left to go on, as it may be one trial of several."""

    kind = "diverged"
    number: int
    step: int
    trial: bool
    range_test: bool  # it was a test of learning rates
    saved: bool


@dataclass
class ModelRecovered(Event):
    """A model that had diverged is finite again."""

    kind = "recovered"
    number: int


@dataclass
class SignalHandled(Event):
    """The script's own handler has received a signal."""

    kind = "signal"
    number: int
    step: int


@dataclass
class ExceptionRaised(Event):
    """An exception, or an exit with a failure status, is leaving the script."""

    kind = "exception"
    type: str
    message: str
    traceback: str
    fatal: bool  # False while the script could still catch it


@dataclass
class ExceptionCaught(Event):
    """The script caught an error, and then ended without another step."""

    kind = "caught"
    error: str
    step: int | None


@dataclass
class LaterScript(Event):
    """A script that did not train has ended well, after another one that had this rank."""

    kind = "sequel"


@dataclass
class RankExited(Event):
    """The rank's script has ended without an error."""

    kind = "exit"
    step: int = 0
    finite: bool | None = None  # whether the weights were; None if they could not be read
    total: int = 0  # the last step, where the trainer has made it known
    trial: bool = False  # its last model was one trial of a search


_BY_KIND: dict[str, Any] = {cls.kind: cls for cls in Event.__subclasses__()}
_OMITTED_IF_NONE = ("traceback", "since", "untouched")  # fields that a line has only where they apply
_Some = TypeVar("_Some", bound=Event)


def of_type(events: Iterable[Event], cls: type[_Some]) -> list[_Some]:
    return [event for event in events if isinstance(event, cls)]


def encode(event: Event) -> dict[str, Any]:
    line = {"kind": event.kind, "time": event.time, "rank": event.rank, "pid": event.pid, **vars(event)}
    return {name: value for name, value in line.items() if value is not None or name not in _OMITTED_IF_NONE}


def decode(line: dict[str, Any]) -> Event:
    cls = _BY_KIND[line["kind"]]
    event: Event = cls(**{each.name: line[each.name] for each in fields(cls) if each.name in line})
    event.time, event.rank, event.pid = line["time"], line["rank"], line["pid"]
    return event


def decode_all(lines: Iterable[dict[str, Any]]) -> list[Event]:
    """Leaves out what only another release can read: an unknown kind, or a line that lacks a field."""
    events = []
    for line in lines:
        with suppress(KeyError, TypeError):
            events.append(decode(line))
    return events
