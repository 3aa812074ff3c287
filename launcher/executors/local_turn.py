"""A run that waits for its turn on this machine."""

import signal

from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import Ended


class Turn:
    """While it waits, `launch stop` may end the run, and `launch resume` may then take it over."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._launch = read_run(plan.folder).launch

    def forfeited(self) -> int | None:
        """The exit status, if the run is no longer ours to start."""
        run = read_run(self.plan.folder)
        if run.ended:
            return run.ended.exit_code
        return None if run.launch == self._launch else 128 + signal.SIGTERM

    def cancel(self, code: int, reason: str = "The sweep was stopped before it.") -> None:
        if self.forfeited() is None:
            Ledger(self.plan.folder).write(Ended("cancelled", reason, code))
