"""Asks a running attempt for its autosaves, reports its fast-forwards, and judges how those have ended."""

import shutil
import time
from dataclasses import dataclass, field

from launcher.checkpoints.autosaves import Request
from launcher.diagnosis.classes import SCHEDULER_CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.run.plan import Plan
from launcher.run.records import FastForwarding, Finished, Landed
from launcher.run.replay import Attempt
from launcher.shared.events import Event, FastForwardBegan, LandingRefused, LandingVerified, of_type
from launcher.supervisor import autosave_schedule
from launcher.supervisor.autosave_schedule import AutosaveSchedule
from launcher.supervisor.autosaves import Autosaves
from launcher.supervisor.node.interface import Node, NodeState, RankState
from launcher.supervisor.run_log import RunLog
from launcher.util.units import format_duration

ADVICE = "The run goes on without that autosave. autosave.every=never spares a script the try."
INTERRUPTIONS = ("cancelled", *SCHEDULER_CLASSES)
# Failures that can strike a fast-forward as they can any other moment.
ACCIDENTS = (
    "killed",
    "network",
    "rendezvous",
    "io_error",
    "disk_full",
    "gpu_hardware",
    "native_crash",
    "node_failure",
)
BUGS = ("user_error", "index_out_of_range", "unknown")  # they end a run, at once or on a repeat
MOST_ACCIDENTS = 4  # on the way to one autosave; then they are put down to the fast-forward


@dataclass
class AutosaveWatch:
    """Follows the autosaves of the current attempt."""

    plan: Plan
    log: RunLog
    autosaves: Autosaves
    nodes: list[Node]
    schedule: AutosaveSchedule = field(init=False)
    step_time: float = 0.0  # seconds; a guess on the long side until two steps have been seen
    _began: float = 0.0
    _count: int = 0
    _has_warned: bool = False

    def begin(self) -> None:
        ends = filter(None, (attempt.finished for attempt in self.log.run.experiment))
        trained = sum(max(0.0, each.time - (each.first_step_time or each.time)) for each in ends)
        self.schedule, self._count = AutosaveSchedule(self.plan.autosave, self.plan.nodes, trained), 0
        self._began = time.monotonic()

    def look(self, states: list[NodeState]) -> None:
        ranks = _ranks(states)
        self._send(self.schedule.observe(time.monotonic(), ranks))
        self._tell(ranks)
        if (count := sum(rank.autosave.count for rank in ranks)) != self._count:
            self._count = count
            self.autosaves.thin(len(self.log.run.attempts))

    def ask_for_last(self, states: list[NodeState]) -> None:
        """Have the ranks save at the next step's end, if they can, and then stand still."""
        ranks = _ranks(states)
        average = (time.monotonic() - self._began) / max([1, *(rank.step for rank in ranks)])
        self.step_time = self.schedule.step_time or average
        self._send(self.schedule.ask_for_last(time.monotonic(), ranks))

    def release(self) -> None:
        self._send(self.schedule.withdraw())

    def _send(self, request: Request | None) -> None:
        if request:
            for node in self.nodes:
                node.request_autosave(request)

    def _tell(self, ranks: list[RankState]) -> None:
        own = [rank.autosave for rank in ranks]
        self._record([event for each in own for event in each.fast_forwards], len(ranks))
        for reason in list(filter(None, (each.stopped for each in own)))[:1]:
            self.log.note(f"there will be no autosaves, as {reason}", warning=True)
        for failure in list(filter(None, (each.failure for each in own)))[:1]:
            if "not finite" not in failure:  # the NaN watch has more to say about that
                self.log.note(f"an autosave was left out: {failure.partition(': ')[0]}", warning=True)
        if self.plan.autosave.every == "auto" and autosave_schedule.can_save(ranks) and not self._has_warned:
            seconds = autosave_schedule.interval(0.0, autosave_schedule.cost(ranks))
            if seconds > autosave_schedule.MOST_LOST:
                self._has_warned = True
                text = f"autosaves are slow, so they come only about every {format_duration(seconds)}"
                self.log.note(f"{text}. autosave.every sets another interval", warning=True)

    def review(self, finished: Finished, events: list[Event]) -> None:
        """Fill in what autosaves add to the record of the attempt. A doubtful landing becomes its failure."""
        for folder in self.plan.folder.shadow.glob("dry-*"):
            shutil.rmtree(folder, ignore_errors=True)
        unlanded = self._record(events)
        refusals, attempt = of_type(events, LandingRefused), self.log.run.attempts[-1]
        if finished.stage in attempt.landed:
            self._count_from(finished, attempt.landed[finished.stage].step)
        if unlanded:  # the steps that it has counted were dry
            finished.step = finished.loss = finished.onset = finished.collapse_onset = None
            finished.origin, finished.doubts, finished.idle = unlanded.target, [], []
        if reason := self._reason_to_refuse(finished, refusals, unlanded):
            summary = f"It cannot go on from the autosave, as {reason.rstrip('.')}."
            where = finished.diagnosis.where if finished.diagnosis and not refusals else None
            finished.diagnosis = Diagnosis("checkpoint_corrupt", summary, where=where, advice=ADVICE)
            finished.refused, finished.doubts = True, []
            self._discard(attempt, is_damage=any(each.damaged for each in refusals))
        finished.autosave = self.autosaves.step_after(finished)

    def _discard(self, attempt: Attempt, is_damage: bool) -> None:
        """Damage is in one autosave. Any other fault would recur with the stage's older ones."""
        for last in list(attempt.fast_forwards.values())[-1:]:
            names = [each.name for each in self.autosaves.complete(last.stage)]
            doomed = {name for name in names if name.step == last.target or not is_damage}
            self.autosaves.discard(doomed.__contains__)

    def _record(self, events: list[Event], ranks: int = 0) -> FastForwardBegan | None:
        """Write down what is new. Returns the fast-forward on which not all ranks have landed, if any."""
        attempt, starts = self.log.run.attempts[-1], of_type(events, FastForwardBegan)
        for stage, began in {each.stage: each for each in starts}.items():
            if stage not in attempt.fast_forwards:
                self.log.write(FastForwarding(attempt.number, stage, began.step, began.target))
            landings = [each for each in of_type(events, LandingVerified) if each.stage == stage]
            if len(landings) < max(ranks, sum(each.stage == stage for each in starts)):
                return began
            if stage not in attempt.landed:
                difference = next(filter(None, (each.difference for each in landings)), None)
                self.log.write(Landed(attempt.number, stage, began.target, difference))
        return None

    def _count_from(self, finished: Finished, step: int) -> None:
        earlier = filter(None, (attempt.finished for attempt in self.log.run.experiment))
        finished.origin = step
        finished.further = all((each.origin or 0) < step for each in earlier if each.stage == finished.stage)

    def _reason_to_refuse(
        self, finished: Finished, refusals: list[LandingRefused], unlanded: FastForwardBegan | None
    ) -> str | None:
        failure, attempt = finished.diagnosis, self.log.run.attempts[-1]
        if failure and failure.cls in INTERRUPTIONS:
            return None
        if refusals:
            return refusals[0].reason
        if unlanded:
            return self._fault_of_fast_forward(failure, unlanded)
        if failure and failure.cls in BUGS and self._may_come_from_landing(finished, failure):
            return f"the script failed after the landing: {failure.summary}"
        # A script may decline to start over where its output exists.
        has_declined = not attempt.resumed and not (failure and failure.cls in ACCIDENTS)
        return "the script does not start over" if attempt.began.prefers_autosave and has_declined else None

    def _may_come_from_landing(self, finished: Finished, failure: Diagnosis) -> bool:
        """It may if the run has been past that step, or if the state is mixed with that of its own resume.

        Otherwise the run stops as for any bug, and keeps the autosave for when the script is mended.
        """
        attempts = self.log.run.experiment
        forward = attempts[-1].fast_forwards.get(finished.stage or 0)
        if not forward or any(
            each.diagnosis and each.diagnosis.summary == failure.summary for each in attempts
        ):
            return False
        ends = (each.finished for each in attempts if each.began.code == attempts[-1].began.code)
        furthest = max((each.step or 0 for each in ends if each and each.stage == finished.stage), default=0)
        return forward.origin > 0 or (finished.step or 0) < furthest

    def _fault_of_fast_forward(self, failure: Diagnosis | None, unlanded: FastForwardBegan) -> str | None:
        if failure is None:
            return "the script has ended before the landing"
        accidents = sum(
            attempt.fast_forwards[unlanded.stage].target == unlanded.target
            for attempt in self.log.run.experiment
            if unlanded.stage in attempt.fast_forwards.keys() - attempt.landed.keys()
            and not (attempt.diagnosis and attempt.diagnosis.cls in INTERRUPTIONS)
        )
        is_accident = failure.cls in ACCIDENTS and accidents < MOST_ACCIDENTS
        return None if is_accident else f"its fast-forward failed: {failure.summary}"


def _ranks(states: list[NodeState]) -> list[RankState]:
    return [rank for state in states for rank in state.ranks]
