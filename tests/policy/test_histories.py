"""Policy and ledger together, over any history of failures and crashes."""

import dataclasses
import tempfile

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from policies import default_policy

from launcher.checkpoints.schema import Checkpoint
from launcher.diagnosis.result import Diagnosis
from launcher.policy.decide import decide
from launcher.policy.failures import current_streak
from launcher.policy.ladder import Options
from launcher.policy.remedies import CATALOGUE, numerical
from launcher.policy.rules import FACTS
from launcher.run.ledger import Ledger
from launcher.run.records import Began, Decided, Finished, Opened
from launcher.shared.paths import RunFolder

REMEDIABLE = sorted(cls for cls, ladder in default_policy().ladders.items() if ladder)
diagnoses = st.builds(
    Diagnosis,
    cls=st.sampled_from(REMEDIABLE + ["nan_loss"] * 8),
    host=st.sampled_from(["node1", "node2"]),
    facts=st.lists(st.sampled_from(sorted(FACTS)), max_size=4),
    related=st.sampled_from([[], ["nan_loss"]]),
)


class Histories(RuleBasedStateMachine):
    @initialize(
        forbid=st.lists(st.sampled_from(sorted(CATALOGUE)), max_size=4),
        numerics=st.booleans(),
        failures=st.integers(0, 6),
        attempts=st.integers(1, 12),
        scheduler=st.booleans(),
    )
    def launch(self, forbid, numerics, failures, attempts, scheduler):
        self.policy = dataclasses.replace(
            default_policy(), forbid=forbid, numerics=numerics, failures=failures
        )
        self.options = Options(attempts, scheduler, lambda: scheduler)
        self.folder = tempfile.TemporaryDirectory()
        self.ledger = Ledger(RunFolder(self.folder.name))
        self.ledger.write(Opened("run", []))
        self.saved = 0

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def stopped(self):
        run = self.ledger.run
        return run.last and run.last.launch == run.launch and run.last.decision.action == "stop"

    def write(self, record, crash):
        """With a crash, a part of the line reaches the disk, and a new supervisor writes it again."""
        if crash:
            with self.ledger.folder.ledger.open("ab") as file:
                file.write(b'{"kind":"decided","time":1,"decision":{"action":"rollback","rem')
            known, self.ledger = self.ledger.run, Ledger(self.ledger.folder)
            assert self.ledger.run == known
        self.ledger.write(record())

    def decision(self):
        return decide(self.policy, self.ledger.run.failures(), self.options)

    @precondition(lambda self: not self.stopped())
    @rule(diagnosis=diagnoses, gain=st.sampled_from([0, 0, 0, 3, 20]), crash=st.integers(0, 4))
    def fail(self, diagnosis, gain, crash):
        number, remedies = len(self.ledger.run.attempts) + 1, self.ledger.run.remedies
        start, newest = (Checkpoint("id", step, "last.pt") for step in (self.saved, self.saved + gain))
        self.saved += gain
        self.write(lambda: Began(number, remedies, start), crash == 0)
        self.write(lambda: Finished(number, diagnosis, step=self.saved + 5, checkpoint=newest), crash == 1)
        undisturbed = self.decision()
        self.write(lambda: Decided(self.decision()), crash == 2)
        assert self.ledger.run.last.decision == undisturbed
        # One failure brings at most one cut, however often the supervisor died over it.
        assert self.ledger.run.remedies.get("lr_scale", 1) >= 0.2 * remedies.get("lr_scale", 1) - 1e-12

    @precondition(lambda self: self.stopped())
    @rule()
    def resume(self):
        remedies = self.ledger.run.remedies
        self.ledger.write(Opened("run", []))
        assert self.ledger.run.remedies == remedies

    @invariant()
    def nothing_forbidden_is_in_force(self):
        remedies = self.ledger.run.remedies
        assert not set(remedies) & {*self.policy.forbid, "skip_batches"}
        assert self.policy.numerics or not numerical(remedies)
        assert remedies.get("lr_scale", 1) >= self.policy.min_lr_scale

    @invariant()
    def budgets_hold_and_so_every_history_ends(self):
        history = self.ledger.run.failures()
        assert sum(not failure.free for failure in history) <= self.options.attempts
        assert sum(not failure.free for failure in current_streak(history)) <= self.policy.failures + 1
        assert all(failure.checkpoint > failure.start for failure in history if failure.free)


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=40, stateful_step_count=25)
