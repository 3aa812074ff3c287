"""The result of a diagnosis: the class of failure, where it happened, and the evidence."""

from dataclasses import dataclass, field
from enum import IntEnum

from launcher.diagnosis.classes import FailureClass
from launcher.shared.omissions import Sample


class Tier(IntEnum):
    """How near a piece of evidence is to the root cause. The lowest wins. Ledgers store the numbers."""

    CAUSE = 0  # an error that is known to have ended a process
    EXTERNAL = 1  # a scheduler or a person ended the job
    LIKELY = 2  # an error that may have been caught
    SYMPTOM = 3  # a time-out or a signal: the answer unless something explains it
    DOUBTFUL = 4  # an error that was probably caught
    ECHO = 5  # an error that a process raises because another one died
    SIGNAL = 6  # an exit status that names a signal which follows most failures
    STATUS = 7  # a bare exit status
    AFTERMATH = 8  # an external stop of a run that had already failed
    HINT = 9  # a warning, which can only explain something else


@dataclass
class Line:
    text: str
    number: int | None = None
    file: str | None = None


@dataclass
class Diagnosis:
    """Why an attempt or a job failed. Ledgers store it, so its fields cannot be renamed."""

    cls: FailureClass
    summary: str = ""  # the error itself, in one line
    rank: int | None = None
    host: str | None = None
    where: str | None = None  # the user's own line: "train.py:84: loss.backward()"
    path: str | None = None  # the file that the error is about, such as a corrupt checkpoint
    related: list[str] = field(default_factory=list)  # other classes that there is evidence of
    evidence: list[Line] = field(default_factory=list)
    echoes: list[str] = field(default_factory=list)
    advice: str = ""
    facts: list[str] = field(default_factory=list)  # what a ladder's `when` can ask about
    time: float | None = None  # when it happened, where the probe saw it
    tier: Tier = Tier.CAUSE
    positions: list[str] = field(default_factory=list)  # where the ranks stood, one line for each place
    sample: Sample | None = None  # the one that a DataLoader could not read
