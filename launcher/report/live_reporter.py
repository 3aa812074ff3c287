"""All that watches a live run. Whatever breaks in here is a warning, never the run's failure."""

import importlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from launcher.policy.remedies import Remedies
from launcher.report import narration
from launcher.report.notifications import Notifier
from launcher.run.plan import Plan
from launcher.run.records import AnyRecord, Began, Ended, Finished, Progress
from launcher.run.replay import Run
from launcher.run.status_check import Status
from launcher.util.terminal import Terminal, say

PLAIN_INTERVAL = 60.0  # seconds between lines of progress in a file or pipe
WARM_UP_DELAY = 0.3  # leaves the interpreter to the loop while it starts the first attempt


@contextmanager
def _harmless(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"Warning: {what} failed: {type(error).__name__}: {error}", "yellow")


def _warm_up() -> None:
    """Load the page's libraries while the run trains, so that its end need not wait for them."""
    with suppress(Exception):  # writing the page will meet the same error, and say so
        importlib.import_module("launcher.report.page").template("run.html")


class LiveReporter:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._terminal = Terminal()
        self._notifier = Notifier(plan)
        self._in_force: Remedies = {}
        self._last_plain_line = time.monotonic()
        self._warm_up = threading.Timer(WARM_UP_DELAY, _warm_up)
        self._warm_up.start()

    def record(self, record: AnyRecord, run: Run) -> None:
        """`run` already includes `record`."""
        if isinstance(record, Began):
            self._in_force = record.remedies
        elif isinstance(record, Finished):
            self._terminal.show("")
        elif isinstance(record, Ended):
            with _harmless("the report"):
                self._write_pages(run)
        with _harmless("a notification"):
            self._notifier.record(record, run)
        with _harmless("the narration"):
            ended = isinstance(record, Ended)
            for remark in (
                narration.closing(self._plan.folder, run) if ended else narration.narrate(record, run)
            ):
                say(*remark)

    def output(self, rank: int | None, kind: str, data: bytes) -> None:
        self._terminal.output(rank, kind, data)

    def progress(self, progress: Progress) -> None:
        with _harmless("the live view"):
            line = narration.live_line(progress, self._in_force)
            if self._terminal.live:
                self._terminal.show(line)
            elif progress.step and time.monotonic() - self._last_plain_line >= PLAIN_INTERVAL:
                self._last_plain_line = time.monotonic()
                say(line)

    def close(self) -> None:
        self._warm_up.cancel()
        self._notifier.close()
        self._terminal.close()

    def _write_pages(self, run: Run) -> None:
        self._warm_up.cancel()
        self._warm_up.join()
        from launcher.report import page

        page.write_run(Status(self._plan.folder, run, run.state))
        if self._plan.swept:
            page.write_sweep_if_over(self._plan.folder.path.parent)
