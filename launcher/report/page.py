"""Writes report.html, a self-contained page for a run or for a sweep.

It is built only from the losses and the ledger. Secrets were masked when the ledger was written, by the
process that knew them.
"""

import json
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from launcher.policy import remedies
from launcher.report import chart, overview, timeline, wording
from launcher.report.final_advice import parting_advice
from launcher.report.summary import step_and_loss
from launcher.run import left_out
from launcher.run.ledger import read_run
from launcher.run.records import Noted
from launcher.run.status_check import Status, find_runs
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import RunFolder
from launcher.util import units
from launcher.util.errors import UsageError
from launcher.util.terminal import visible

OURS = b'<meta name="generator" content="launcher">'


def _as_text(value: Any) -> Any:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "timeline": timeline, "colours": chart.COLOURS}
    environment.filters |= {
        "duration": units.format_duration,
        "counted": units.counted,
        "spelt": lambda chosen: ", ".join(remedies.spell(chosen)),
        "clock": lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds)),
        "indented": lambda data: json.dumps(data, indent=2, ensure_ascii=False),
    }
    environment.get_template("base.html")
    return environment


def template(name: str) -> Template:
    return _environment().get_template(name)


def _last_steps(status: Status) -> dict[int, float]:
    """When each attempt took its last step: the time of its loss file, which is flushed as it trains."""
    times = {}
    for attempt in status.run.attempts:
        with suppress(OSError):
            times[attempt.number] = status.folder.attempt(attempt.number).curve.stat().st_mtime
    return times


def _save(path: Path, page: str) -> Path:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if OURS not in file.read(500):
            raise UsageError(f"{path} is not the launcher's, so it is left alone. Move it to get a report.")
    write_atomically(path, page.encode())
    return path


def write_run(status: Status) -> Path:
    run = status.run
    step, loss = step_and_loss(status)
    stretches = timeline.stretches(run, step)
    svg = chart.loss_chart(status.folder, stretches)
    page = template("run.html").render(
        status=status,
        run=run,
        name=run.opened.name if run.opened else status.folder.path.name,
        loss=loss,
        advice=parting_advice(run),
        stretches=stretches,
        skipped_samples=left_out.skipped_samples(run),
        chart=svg and Markup(svg),
        spent=timeline.time_spent(run, _last_steps(status), step),
        notes=[record for record in run.records if isinstance(record, Noted)],
    )
    return _save(status.folder.report, page)


def write_sweep(root: Path, statuses: list[Status]) -> Path:
    page = template("sweep.html").render(
        name=root.name,
        tally=overview.tally(statuses),
        rows=[overview.row(status, root) for status in statuses],
        keys=overview.swept_keys(statuses),
        causes=overview.causes(statuses, root),
    )
    return _save(RunFolder(root).report, page)


def write_sweep_if_over(root: Path) -> None:
    """Write the sweep's report if all its runs have ended.

    Each run calls this as it ends, because on a cluster no other process is left to do it.
    """
    statuses: list[Status] = []
    for folder in reversed(find_runs(root)):  # the last elements are the likeliest to be waiting
        run = read_run(folder)
        if not run.ended:
            return
        statuses.insert(0, Status(folder, run, run.state))
    if not os.path.exists(RunFolder(root).ledger):
        write_sweep(root, statuses)
