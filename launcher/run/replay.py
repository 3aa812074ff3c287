"""The state of a run, which is rebuilt by replaying its ledger's records in order."""

from dataclasses import dataclass, field

from launcher.diagnosis.result import Diagnosis
from launcher.policy import remedies
from launcher.policy.failures import Failure
from launcher.policy.remedies import Remedies
from launcher.policy.rules import Decision
from launcher.run.records import (
    AnyRecord,
    Began,
    Collapsed,
    Decided,
    Ended,
    FastForwarding,
    Finished,
    Landed,
    Noted,
    Opened,
    Requeued,
    Resumed,
    Started,
    Submitted,
)
from launcher.run.states import State


@dataclass
class Attempt:
    """One start of the trainer, with the records that belong to it."""

    began: Began
    launch: int  # counts the run's launches; the limits on attempts start anew with each
    finished: Finished | None = None
    decision: Decision | None = None
    resumed: dict[int, Resumed] = field(default_factory=dict)  # by stage, as are the next two
    fast_forwards: dict[int, FastForwarding] = field(default_factory=dict)
    landed: dict[int, Landed] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return self.began.number

    @property
    def starts(self) -> dict[int, int]:
        """By stage: the step from which it really trained."""
        own = {stage: each.step for stage, each in self.resumed.items()}
        return dict(sorted((own | {stage: each.step for stage, each in self.landed.items()}).items()))

    @property
    def from_step(self) -> int | None:
        """The step of the checkpoint or autosave that the trainer was seen to go on from."""
        if starts := self.starts:
            return next(filter(None, reversed(starts.values())), None)
        chosen = self.began.checkpoint  # the first release did not verify, but saw the file being read
        return chosen.step if chosen and self.finished and self.finished.resumed else None

    @property
    def remedies(self) -> Remedies:
        """The remedies that it began with, less any that did not take effect."""
        idle = self.finished.idle if self.finished else ()
        return {name: value for name, value in self.began.remedies.items() if name not in idle}

    @property
    def acting(self) -> Remedies:
        """`remedies`, less those that act on demand and were never called for."""
        applied = self.finished.applied if self.finished else self.remedies
        spare = remedies.ON_DEMAND - set(applied)
        return {name: value for name, value in self.remedies.items() if name not in spare}

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.finished.diagnosis if self.finished else None

    @property
    def guessed_wrong(self) -> bool:
        """Whether it failed only through our guess at how the script resumes, which the policy ignores."""
        return bool(self.finished and self.finished.guess in ("wrong", "skips"))

    @property
    def is_refused(self) -> bool:
        """Whether it failed only through a fast-forward, which the policy ignores as well."""
        return bool(self.finished and self.finished.refused)


@dataclass
class Run:
    """All that the ledger says about a run. `add` folds in one record."""

    records: list[AnyRecord] = field(default_factory=list)
    opened: Opened | None = None  # the latest, as are the next two
    started: Started | None = None
    ended: Ended | None = None
    state: State = "pending"  # as far as the ledger knows: it cannot know `lost`
    job_id: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    remedies: Remedies = field(default_factory=dict)  # in force now
    launch: int = 0
    applied: Remedies = field(default_factory=dict)  # what the latest launch's `apply=` changed
    lifted: set[str] = field(default_factory=set)  # what the latest launch forbids, and does not ask for
    staged: dict[int, Remedies] = field(default_factory=dict)  # by stage: what was decided for it alone
    first_attempt: int = 0  # of the present experiment, where the folder has held another
    rewind: int | None = None  # the step that the next attempt is to go back to, by the user's wish
    collapse: Collapsed | None = None  # while it lasts
    noted_doubts: list[str] = field(default_factory=list)

    @property
    def last(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def experiment(self) -> list[Attempt]:
        """The attempts since the folder was last launched with another command or other settings."""
        return self.attempts[max(0, self.first_attempt - 1) :]

    @property
    def in_force(self) -> Remedies:
        """`remedies`, less any that the last attempt has shown to have no effect."""
        idle = self.last.finished.idle if self.last and self.last.finished else ()
        return {name: value for name, value in self.remedies.items() if name not in idle}

    @property
    def doubts(self) -> list[str]:
        """The doubts about the result as it stands."""
        finished = self.experiment[-1].finished if self.experiment else None
        live = filter(None, [self.collapse and self.collapse.text])
        latest = finished.doubts if finished and finished.step else live
        return list(dict.fromkeys([*latest, *(finished.doubts if finished else ()), *self.noted_doubts]))

    @property
    def has_stages(self) -> bool:
        """Whether it has trained more than one model."""
        ended_in = (attempt.finished.stage or 1 for attempt in self.attempts if attempt.finished)
        return max([1, *ended_in, *(stage for attempt in self.attempts for stage in attempt.resumed)]) > 1

    @property
    def numerics_changed(self) -> bool:
        own = self.experiment
        behind = self.attempts if own and own[0].from_step else own
        return any(remedies.numerical(attempt.acting) for attempt in behind)

    def failures(self) -> list[Failure]:
        """The failures since the last launch or resume, which are those that count against its limits."""
        failures = []
        loads = True
        for attempt in self.attempts:
            finished, chosen = attempt.finished, attempt.began.checkpoint
            if attempt.launch != self.attempts[-1].launch or not finished or not finished.diagnosis:
                continue
            if attempt.guessed_wrong or attempt.is_refused:
                continue
            loads = loads if finished.resumed is None else finished.resumed
            hoped = chosen.step if chosen and loads else 0
            start = hoped if finished.origin is None else finished.origin
            own = finished.checkpoint.step if finished.checkpoint and loads else 0
            failures.append(
                Failure(
                    diagnosis=finished.diagnosis,
                    remedies=attempt.began.remedies_in(finished.stage),
                    start=start,
                    step=start if finished.step is None else finished.step,
                    onset=finished.onset,
                    checkpoint=max(own, finished.autosave),
                    unavailable=finished.unavailable,
                    decision=attempt.decision,
                    stage=finished.stage,
                    further=finished.further,
                )
            )
        return failures

    def add(self, record: AnyRecord) -> None:
        self.records.append(record)
        match record:
            case Opened():
                if record.fresh:
                    self.remedies, self.staged, self.first_attempt = {}, {}, len(self.attempts) + 1
                    self.collapse, self.noted_doubts = None, []
                # A launch that ended before its first attempt has not gone back yet.
                self.rewind = self.rewind if record.rewind is None and not record.fresh else record.rewind
                # The same `apply=` as last time must not undo a deeper cut that the ladder has made since.
                before = self.opened.remedies if self.opened and not record.fresh else {}
                self.applied = {
                    key: value for key, value in record.remedies.items() if before.get(key) != value
                }
                # What is both asked for and forbidden stays, unless the ban is the newer wish.
                known = self.opened.forbidden if self.opened else ()
                asked = {name for name in record.remedies if name in self.applied or name in known}
                self.lifted = set(record.forbidden) - (asked & {*self.remedies, *self.applied})
                self.opened, self.started, self.ended, self.job_id = record, None, None, None
                self.state, self.launch = "pending", self.launch + 1
                self._overrule()
            case Submitted():
                self.job_id = record.job_id
            case Started():
                self.started, self.ended, self.state, self.job_id = record, None, "running", record.job_id
            case Began():
                self.attempts.append(Attempt(record, self.launch))
                self.collapse = self.collapse if self.rewind is None else None
                self.rewind = None
            case Resumed() if self.attempts:
                self.attempts[-1].resumed[record.stage] = record
            case FastForwarding() if self.attempts:
                self.attempts[-1].fast_forwards[record.stage] = record
            case Landed() if self.attempts:
                self.attempts[-1].landed[record.stage] = record
            case Finished() if self.attempts:
                self.attempts[-1].finished = record
                self.collapse = None if record.onset is not None else self.collapse
            case Collapsed():
                self.collapse = record if record.text else None
            case Noted(doubt=True):
                self.noted_doubts.append(record.text)
            case Decided() if self.attempts:
                self.attempts[-1].decision = record.decision
                if self.attempts[-1].number >= self.first_attempt:
                    self._decide(self.attempts[-1], record.decision)
            case Requeued():
                self.state = "pending"
            case Ended():
                self.ended, self.state = record, record.state

    def _decide(self, attempt: Attempt, decision: Decision) -> None:
        stage = attempt.finished.stage if attempt.finished else None
        brings = any(map(remedies.staged, decision.added.values()))
        if stage is not None and (brings or (decision.action == "rollback" and stage in self.staged)):
            self.staged = self.staged | {stage: remedies.staged(decision.remedies)}
        # Those of other stages are still listed, unless this stage has its own.
        others = {name: value for each in self.staged.values() for name, value in each.items()}
        self.remedies = others | decision.remedies
        if attempt.launch < self.launch:
            self._overrule()

    def _overrule(self) -> None:
        """Put the latest launch's `apply=` and `policy.forbid` above what the policy decided before."""

        def left(some: Remedies) -> Remedies:
            return {name: value for name, value in some.items() if name not in {*self.lifted, *self.applied}}

        self.remedies = left(self.remedies) | self.applied
        self.staged = {stage: left(own) for stage, own in self.staged.items() if left(own)}
