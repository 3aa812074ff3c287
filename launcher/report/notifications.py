"""Decides which ledger records deserve a notification, and sends them in the background."""

import json
import subprocess
import sys
import threading
from typing import Any

from launcher.policy import remedies
from launcher.report import narration, wording
from launcher.report.summary import summary
from launcher.run.plan import Plan
from launcher.run.records import AnyRecord, Began, Collapsed, Decided, Ended
from launcher.run.redaction import Redactor
from launcher.run.replay import Run
from launcher.run.status_check import Status
from launcher.shared.paths import PACKAGE
from launcher.util.terminal import say, visible

PATIENCE = 20  # seconds for one event to reach all its endpoints


def notable_event(record: AnyRecord, run: Run) -> tuple[str, str] | None:
    """The event's name and text, or None. A cancellation is not notified: whoever stopped the run knows."""
    match record:
        case Ended(state="succeeded" | "failed"):
            return record.state, narration.outcome_line(run, record.state)
        case Decided(decision=decision) if decision.action == "wait_for_space":
            return "waiting_for_space", "The disk is full. The run goes on when there is room."
        case Collapsed(text=str()):
            return "collapse", f"The loss has collapsed. {wording.AFTER_COLLAPSE}"
        case Began() if len(run.attempts) > 1 and run.attempts[-2].launch == run.launch:
            before, now = (remedies.numerical(attempt.began.remedies) for attempt in run.attempts[-2:])
            # One that acts on demand may never change anything. If it does, the run's end says what.
            differing = (name for name in {*before, *now} if before.get(name) != now.get(name))
            if not all(name in remedies.ON_DEMAND for name in differing):
                return "numerics_changed", f"Attempt {record.number} changes the numerics."
    return None


def event_for(plan: Plan, record: AnyRecord, run: Run) -> dict[str, Any] | None:
    if not (found := notable_event(record, run)):
        return None
    name, news = found
    title = wording.outcome(run, record.state) if isinstance(record, Ended) else name.replace("_", " ")
    return make_event(plan, Status(plan.folder, run, run.state), name, title, news, record.time)


def make_event(plan: Plan, status: Status, name: str, title: str, news: str, when: float) -> dict[str, Any]:
    lines = [*narration.history_lines(status.run, status.state), ("Folder", plan.run_dir)]
    event = {
        "event": name,
        "time": when,
        "title": visible(f"{plan.name}: {title.lower()}"),
        "text": visible("\n".join([news, *(f"{label}: {text}" for label, text in lines)])),
        **summary(status),
    }
    return dict(Redactor(plan).data(event))


class Notifier:
    """Sends each event from its own subprocess, which gives up if an endpoint takes too long."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._deliveries: list[threading.Thread] = []

    def record(self, record: AnyRecord, run: Run) -> None:
        if (self._plan.notify or self._plan.hook) and (event := event_for(self._plan, record, run)):
            self._deliveries.append(threading.Thread(target=self.deliver, args=(event,), daemon=True))
            self._deliveries[-1].start()

    def close(self) -> None:
        for delivery in self._deliveries:
            delivery.join()

    def deliver(self, event: dict[str, Any]) -> None:
        plan = self._plan
        # Sent on stdin, since URLs may hold tokens and every user of the machine can read a command line.
        request = {
            "event": event,
            "urls": plan.notify,
            "hook": plan.hook,
            "cwd": plan.launched_in or plan.cwd,
            "seconds": PATIENCE,
        }
        try:
            problems = subprocess.run(
                [sys.executable, "-m", "launcher.report.delivery"],
                input=json.dumps(request),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                cwd=PACKAGE.parent,
                start_new_session=True,
            ).stdout.splitlines()
        except OSError as error:
            problems = [f"was not sent: {error}"]
        for problem in problems:
            say(f"Warning: the notification `{event['event']}` {Redactor(plan).text(problem)}", "yellow")
