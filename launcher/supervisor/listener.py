"""How a supervisor tells the outside world about a run, without knowing of terminals or reports."""

from typing import Protocol

from launcher.run.records import AnyRecord, Progress
from launcher.run.replay import Run


class Listener(Protocol):
    """Receives what happens in a run. A failure of its own must not raise."""

    def record(self, record: AnyRecord, run: Run) -> None:
        """A record has been added to the ledger. `run` already includes it."""

    def output(self, rank: int | None, kind: str, data: bytes) -> None:
        """The trainer has printed this to `out` or `err`. Called from another thread."""

    def progress(self, progress: Progress) -> None:
        """The latest step and loss, about twice a second."""

    def close(self) -> None:
        """The supervisor is done."""
