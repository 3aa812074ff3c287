"""How a supervisor records anything: secrets are masked, then it goes to the ledger and the listener."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from launcher.run.ledger import Ledger
from launcher.run.plan import Plan
from launcher.run.records import AnyRecord, Ended, Finished, Noted
from launcher.run.redaction import Redactor
from launcher.supervisor.listener import Listener
from launcher.util.errors import GiveUp

APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT


class RunLog:
    """Writes records and notes, and contains the failures of the supervisor's optional parts."""

    def __init__(self, plan: Plan, listener: Listener) -> None:
        self.ledger = Ledger(plan.folder)
        self.run = self.ledger.run
        self.listener = listener
        self._redactor = Redactor(plan)
        self._said: set[str] = set()

    def write(self, record: AnyRecord) -> None:
        if isinstance(record, Finished):
            record.doubts = self._redact(record.doubts)
            if diagnosis := record.diagnosis:
                # A password may be a word such as "network", but the class gives nothing away.
                fields = self._redact(msgspec.to_builtins(diagnosis)) | {"cls": diagnosis.cls}
                record.diagnosis = msgspec.convert(fields, type(diagnosis))
        elif isinstance(record, Noted):
            record.text = self._redact(record.text)
        elif isinstance(record, Ended):
            record.reason = self._redact(record.reason)
        self.ledger.write(record)
        self.listener.record(record, self.run)

    def note(self, text: str, warning: bool = False) -> None:
        """Tell the user something. The same text is said only once."""
        if text not in self._said:
            self._said.add(text)
            self.write(Noted(text, warning))

    def doubt(self, text: str) -> None:
        """Record a warning that stays with the run's result."""
        if self._redact(text) not in self.run.noted_doubts:
            self.write(Noted(text, warning=True, doubt=True))

    @contextmanager
    def warn_on_error(self, what: str) -> Iterator[None]:
        """Turn a bug of ours in this block into a warning, so that the run goes on without that part."""
        try:
            yield
        except GiveUp:
            raise
        except Exception as error:
            self.note(f"the launcher failed at {what}: {self.own_error(error)}", warning=True)

    def own_error(self, error: Exception) -> str:
        """Describe a bug of ours in one line, and write its traceback to a file, once."""
        text, path = f"{type(error).__name__}: {error}", self.ledger.folder.errors
        if text not in self._said:
            self._said.add(text)
            with suppress(OSError), open(os.open(path, APPEND, 0o600), "w", errors="replace") as file:
                traceback.print_exception(error, file=file)
        return f"{text} (the traceback is in {path.name})"

    def _redact(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redact(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._redact(item) for item in value]
        if isinstance(value, str):  # a file name need not be valid UTF-8, but JSON must
            return self._redactor.text(value).encode(errors="replace").decode()
        return value
