"""Getting through a full disk."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from launcher.errors import GiveUp
from launcher.ledger.file import FULL
from launcher.plan import Plan
from launcher.supervisor import quota
from launcher.supervisor.alarm import Alarm
from launcher.supervisor.disk import MARGIN, fits
from launcher.supervisor.journal import Journal
from launcher.supervisor.keeper import Keeper

T = TypeVar("T")


@dataclass
class Space:
    plan: Plan
    journal: Journal
    keeper: Keeper
    alarm: Alarm

    def despite_a_full_disk(self, action: Callable[[], T]) -> T:
        for _ in range(3):
            try:
                return action()
            except OSError as error:
                if error.errno not in FULL:
                    raise GiveUp(f"the checkpoints cannot be reached: {error}") from error
                self.wait(error.filename)
                self.alarm.pause(1.0)
        raise GiveUp("the disk is full")

    def wait(self, failed_path: str | None) -> None:
        """Until there is room for one more checkpoint, and for our own records."""
        if not self._has_room(failed_path):
            self.keeper.free_space()
            quota.free_space(self.plan, len(self.journal.run.attempts))
        until = time.monotonic() + self.plan.policy.space_wait
        while not self._has_room(failed_path):
            self.journal.note("the disk is full, and our spare copies are dropped: waiting for space", True)
            if time.monotonic() > until or self.alarm.interruption():
                raise GiveUp("the disk stayed full")
            self.alarm.pause(1.0)
        self.journal.ledger.reserve()

    def _has_room(self, failed_path: str | None) -> bool:
        newest = next(
            (a.finished.checkpoint for a in reversed(self.journal.run.attempts) if a.finished), None
        )
        size = MARGIN + (_size(Path(newest.path)) if newest else 0)
        paths = [path for path in (newest.path if newest else None, failed_path) if path]
        folders = {Path(self.plan.cwd, path).parent for path in paths} or {Path(self.plan.cwd)}
        return fits(Path(self.plan.run_dir)) and all(fits(folder, size) for folder in folders)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
