"""The state of a run: a fold over its records."""

from dataclasses import dataclass, field

from launcher import remedies
from launcher.diagnosis.model import Diagnosis
from launcher.ledger.records import (
    AnyRecord,
    Began,
    Decided,
    Ended,
    Finished,
    Opened,
    Requeued,
    Started,
    Submitted,
)
from launcher.policy.history import Failure
from launcher.policy.model import Decision
from launcher.remedies import Remedies


@dataclass
class Attempt:
    began: Began
    launch: int  # counts the run's launches; each has its own budget
    finished: Finished | None = None
    decision: Decision | None = None

    @property
    def number(self) -> int:
        return self.began.number

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.finished.diagnosis if self.finished else None


@dataclass
class Run:
    records: list[AnyRecord] = field(default_factory=list)
    opened: Opened | None = None  # the latest, as are the next two
    started: Started | None = None
    ended: Ended | None = None
    state: str = "pending"  # as far as the ledger knows: it cannot know `lost`
    job_id: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    remedies: Remedies = field(default_factory=dict)  # in force now
    launch: int = 0
    applied: Remedies = field(default_factory=dict)  # what the latest launch's `apply=` changed

    @property
    def last(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def numerics_changed(self) -> bool:
        return any(remedies.numerical(attempt.began.remedies) for attempt in self.attempts)

    def failures(self) -> list[Failure]:
        """Those that share the last attempt's budget."""
        failures = []
        loads = True
        for attempt in self.attempts:
            finished, chosen = attempt.finished, attempt.began.checkpoint
            if attempt.launch != self.attempts[-1].launch or not finished or not finished.diagnosis:
                continue
            loads = loads if finished.resumed is None else finished.resumed
            start = chosen.step if chosen and loads else 0
            failures.append(
                Failure(
                    diagnosis=finished.diagnosis,
                    remedies=attempt.began.remedies,
                    start=start,
                    step=start if finished.step is None else finished.step,
                    onset=finished.onset,
                    checkpoint=finished.checkpoint.step if finished.checkpoint and loads else 0,
                    unavailable=finished.unavailable,
                    decision=attempt.decision,
                )
            )
        return failures

    def add(self, record: AnyRecord) -> None:
        self.records.append(record)
        match record:
            case Opened():
                # The same `apply=` as last time must not undo a deeper cut that the ladder has made since.
                before = self.opened.remedies if self.opened else {}
                self.applied = {
                    key: value for key, value in record.remedies.items() if before.get(key) != value
                }
                self.opened, self.started, self.ended, self.job_id = record, None, None, None
                self.state, self.launch = "pending", self.launch + 1
                self.remedies = self.remedies | self.applied
            case Submitted():
                self.job_id = record.job_id
            case Started():
                self.started, self.ended, self.state, self.job_id = record, None, "running", record.job_id
            case Began():
                self.attempts.append(Attempt(record, self.launch))
            case Finished() if self.attempts:
                self.attempts[-1].finished = record
            case Decided() if self.attempts:
                self.attempts[-1].decision = record.decision
                overdue = self.attempts[-1].launch < self.launch
                self.remedies = record.decision.remedies | (self.applied if overdue else {})
            case Requeued():
                self.state = "pending"
            case Ended():
                self.ended, self.state = record, record.state
