"""Warns of a finite collapse while the run goes on, and says when to roll back for one."""

import dataclasses
from collections.abc import Callable

from launcher.diagnosis.classes import DIVERGENCES
from launcher.diagnosis.result import Diagnosis
from launcher.policy.collapse import Collapse
from launcher.policy.rules import Decision
from launcher.policy.verdict import Evidence, collapse_text, collapsed
from launcher.run.plan import Plan
from launcher.run.records import Collapsed
from launcher.run.replay import Run
from launcher.supervisor.checkpoints import Checkpoints
from launcher.supervisor.conclusion import conclude
from launcher.supervisor.curves import Curves
from launcher.supervisor.node.interface import Outcome
from launcher.supervisor.run_log import RunLog


class CollapseWatch:
    """Follows the loss curve of the current attempt."""

    def __init__(
        self, plan: Plan, log: RunLog, checkpoints: Checkpoints, decide: Callable[[Run], Decision]
    ) -> None:
        self.plan, self.log, self.run = plan, log, log.run
        self._checkpoints, self._decide = checkpoints, decide
        self._followed: tuple[int, Curves] | None = None

    @property
    def _curves(self) -> Curves:
        number = self.run.attempts[-1].number
        if self._followed is None or self._followed[0] != number:
            self._followed = number, Curves(self.plan.folder, self.run)
        return self._followed[1]

    def look(self) -> Diagnosis | None:
        """Read the new losses and record any warning. Returns a diagnosis if the attempt is to be ended."""
        curves = self._curves
        if not (curves.read_on() and curves.step):
            return None
        current = curves.current()
        if current and self.rolls_back(current):
            return collapsed(current)
        some = current or next(iter(curves.left()), None)
        if bool(some) != bool(self.run.collapse):
            self.log.write(Collapsed(collapse_text(some), some.onset) if some else Collapsed(None))
        return None

    def at_end(self) -> Collapse | None:
        """The last model's collapse. That of an earlier model becomes a doubt, which no restart can lift."""
        curves = self._curves
        while not curves.read_on():
            pass
        for each in curves.left():
            self.log.doubt(f"In an earlier stage: {collapse_text(each)}")
        return curves.current(ended=True)

    def rolls_back(self, collapse: Collapse) -> bool:
        """Whether to roll back. Never without a remedy to try: the run would fail where it could finish."""
        run, curves = self.run, self._curves
        has_diverged = any(each.diagnosis and each.diagnosis.cls in DIVERGENCES for each in run.experiment)
        if not (has_diverged or self.plan.policy.collapse == "rollback"):
            return False
        seen = Evidence(stopped_for=collapsed(collapse), collapse=collapse)
        finished = conclude(self.plan, run, seen, [Outcome(events=curves.own.events, step=curves.step)], [])
        finished.checkpoint = self._checkpoints.newest()  # progress makes used rungs available again
        for start in list(run.attempts[-1].starts.items())[-1:]:
            finished.stage, finished.origin = start
        finished.autosave = self._checkpoints.autosaves.step_after(finished)
        supposed = [*run.attempts[:-1], dataclasses.replace(run.attempts[-1], finished=finished)]
        return self._decide(dataclasses.replace(run, attempts=supposed)).action != "stop"
