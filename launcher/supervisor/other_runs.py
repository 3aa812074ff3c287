"""Other runs that write this run's checkpoint files: live ones, and the other elements of its sweep."""

import os
from itertools import product
from pathlib import Path

from launcher.checkpoints.catalog import Segment
from launcher.checkpoints.claims import Claims
from launcher.run.ledger import read_run
from launcher.run.plan import Plan
from launcher.run.states import ACTIVE
from launcher.run.status_check import state_of
from launcher.shared.paths import RunFolder, is_under, state_folder
from launcher.supervisor.run_log import RunLog

OWN_FOLDER = "Give each its own output folder, such as {run_dir}/out."


class OtherRuns:
    """Claims the checkpoint files that this run writes, and looks up who else has claimed them."""

    def __init__(self, plan: Plan, log: RunLog) -> None:
        self.log, self.home = log, os.path.realpath(plan.run_dir)
        self._users = Claims(state_folder() / "claims", self.home)
        # A sweep's claims outlast its elements, which may run one after the other.
        self._sweep = [Claims(Path(self.home).parent / ".claims", self.home)] if plan.swept else []
        self._claimed: dict[str, None] = {}

    def claim(self, paths: list[str]) -> None:
        """Say that this run has written these, and warn of any that another has written too."""
        new = [path for path in paths if path not in self._claimed and not is_under(path, self.home)]
        self._claimed |= dict.fromkeys(new)
        every = (self._users, *self._sweep)
        for claims, path in product(every, new):
            claims.add(path)
        found = [[other, path] for path in new for other in self.writers(path)]
        for claims, (other, path) in product(every, found):
            if _is_live(RunFolder(other)):
                claims.tell(other, path)
        for other, path in found + [each for claims in every for each in claims.told()]:
            text = f"This run and {other} write the same checkpoint files in {os.path.dirname(path)}"
            self.log.doubt(f"{text}. {OWN_FOLDER}")

    def writers(self, path: str) -> list[str]:
        """The folders of the other runs that have written this file."""
        live = [run for run in self._users.others(path) if _is_live(RunFolder(run))]
        return list(dict.fromkeys([*self._elements(path), *live]))

    def _elements(self, path: str) -> list[str]:
        return [run for claims in self._sweep for run in claims.others(path)]

    def reason_to_stop(self, segment: Segment) -> str | None:
        """Why this training must stop. It may start from another run's weights, but not resume that run."""
        for path in () if segment.parent else segment.start.loaded:
            for other in self.writers(path):
                if path in self._claimed or (segment.start.restored and other in self._elements(path)):
                    return f"The script has resumed from {path}, which {other} wrote."
                if other in self._elements(path):
                    self.log.doubt(f"The script has loaded {path}, which {other} wrote.")
        return None

    def release(self) -> None:
        self._users.release(list(self._claimed))


def _is_live(folder: RunFolder) -> bool:
    run = read_run(folder) if os.access(folder.ledger, os.R_OK) else None
    return bool(run and run.records and state_of(folder, run) in ACTIVE)
