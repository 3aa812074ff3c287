"""The ledger: a run's append-only file of records, one JSON object per line."""

import os
from contextlib import suppress

import msgspec

from launcher.run.records import FORMAT, AnyRecord, Opened
from launcher.run.replay import Run
from launcher.shared import jsonlines
from launcher.shared.paths import RunFolder
from launcher.util.errors import UsageError

RESERVE_BYTES = 256 * 1024
_DECODER: msgspec.json.Decoder[AnyRecord] = msgspec.json.Decoder(AnyRecord)


def read_run(folder: RunFolder) -> Run:
    """Replay a run's ledger. A folder without one gives an empty `Run`."""
    run = Run()
    try:
        lines = folder.ledger.read_bytes().splitlines()
    except FileNotFoundError:
        return run
    except OSError as error:
        raise UsageError(f"Cannot read {folder.ledger}: {error.strerror}.") from error
    for line in lines:
        try:
            record = _DECODER.decode(line)
        except (msgspec.DecodeError, UnicodeError):  # torn by a crash
            continue
        if isinstance(record, Opened) and record.format > FORMAT:
            raise UsageError(f"{folder.path} was written by a newer launcher (format {record.format}).")
        run.add(record)
    return run


class Ledger:
    """Appends records and keeps `run` in step with them."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.run = read_run(folder)
        self._unwritten: list[bytes] = []

    def write(self, record: AnyRecord) -> None:
        """Append a record. While the disk is full or failing, it waits in memory for the next one."""
        self.run.add(record)
        self._unwritten.append(msgspec.json.encode(record))
        if not self.flush():
            self.release()
            self.flush()

    def flush(self) -> bool:
        """Write the waiting records. Returns whether none is left."""
        with suppress(OSError):
            while self._unwritten:
                jsonlines.append(self.folder.ledger, self._unwritten[0], sync=True)
                del self._unwritten[0]
        return not self._unwritten

    def reserve(self) -> None:
        """Set some space aside, so that the ledger can still say that its disk is full."""
        with suppress(OSError):
            if self.folder.reserve.exists() and self.folder.reserve.stat().st_size == RESERVE_BYTES:
                return
            self.folder.reserve.write_bytes(os.urandom(RESERVE_BYTES))  # zeros would be compressed away

    def release(self) -> None:
        with suppress(OSError):
            self.folder.reserve.unlink()
