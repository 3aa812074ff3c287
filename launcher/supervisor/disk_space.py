"""What the supervisor does when a disk is full or failing."""

import errno
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from launcher.run import quota
from launcher.run.plan import Plan
from launcher.supervisor.checkpoints import Checkpoints
from launcher.supervisor.interruptions import Interruptions
from launcher.supervisor.run_log import RunLog
from launcher.util.disk import FULL, MARGIN, has_room, size_of_tree
from launcher.util.errors import GiveUp

T = TypeVar("T")
TRANSIENT = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT)
RETRIES = (1.0, 2.0, 5.0, 15.0, 40.0)  # seconds


@dataclass
class DiskSpace:
    """Retries file operations, frees the launcher's own files, and waits for room."""

    plan: Plan
    log: RunLog
    checkpoints: Checkpoints
    interruptions: Interruptions

    def retry(self, action: Callable[[], T]) -> T:
        """Call `action`, and again after a full disk or a transient error. Raises GiveUp in the end."""
        for pause in RETRIES:
            try:
                return action()
            except OSError as error:
                trouble = error
                if error.errno in FULL:
                    self.wait(error.filename)
                elif error.errno not in TRANSIENT:
                    break
                self.interruptions.pause(pause)
        raise GiveUp(f"the checkpoints cannot be reached: {trouble}")

    def flush_ledger(self) -> None:
        """Keep trying to write the ledger's last lines, without which an ended run would look lost."""
        for pause in RETRIES:
            if self.log.ledger.flush():
                return
            self.interruptions.pause(pause)

    def wait(self, failed_path: str | None) -> None:
        """Wait until there is room for one more checkpoint, and for our own records."""
        if not self._has_room(failed_path):
            self.checkpoints.free_space()
            quota.free_space(self.plan, len(self.log.run.attempts))
        if not self._has_room(failed_path) and self.checkpoints.newest():  # or it is all that there is
            self.checkpoints.autosaves.remove_all()
        until = time.monotonic() + self.plan.policy.space_wait
        while not self._has_room(failed_path):
            self.log.note("the disk is full, and our spare copies are dropped: waiting for space", True)
            if time.monotonic() > until or self.interruptions.check():
                raise GiveUp("the disk stayed full")
            self.interruptions.pause(1.0)
        self.log.ledger.reserve()

    def _has_room(self, failed_path: str | None) -> bool:
        newest = next((a.finished.checkpoint for a in reversed(self.log.run.attempts) if a.finished), None)
        size = MARGIN + (size_of_tree(Path(newest.path)) if newest else 0)
        paths = [path for path in (newest.path if newest else None, failed_path) if path]
        folders = {Path(self.plan.cwd, path).parent for path in paths} or {Path(self.plan.cwd)}
        return has_room(Path(self.plan.run_dir)) and all(has_room(folder, size) for folder in folders)
