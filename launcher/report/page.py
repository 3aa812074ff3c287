"""Writes report.html, a self-contained page for a run or for a sweep.

It is built from the ledger, the losses and the metrics. Secrets were masked when the ledger was written, by
the process that knew them.
"""

import base64
import hashlib
import json
import os
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from launcher.policy import remedies
from launcher.report import chart, overview, sweep_advice, sweep_chart, sweep_results, timeline, wording
from launcher.report.final_advice import parting_advice
from launcher.report.measurements import measure
from launcher.report.summary import step_and_loss
from launcher.run import hydra_job, left_out
from launcher.run.ledger import read_run
from launcher.run.records import Noted
from launcher.run.status_check import Status, find_runs
from launcher.shared import metric_files
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import RunFolder
from launcher.util import units
from launcher.util.errors import UsageError
from launcher.util.terminal import visible

OURS = b'<meta name="generator" content="launcher">'
TEMPLATES = Path(__file__).with_name("templates")


def _as_text(value: Any) -> Any:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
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
        "figure": lambda value: f"{value:.5g}",
        "spelt": lambda chosen: ", ".join(remedies.spell(chosen)),
        "clock": lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds)),
        "indented": lambda data: json.dumps(data, indent=2, ensure_ascii=False),
    }
    environment.get_template("base.html")
    return environment


def template(name: str) -> Template:
    return _environment().get_template(name)


def _save(path: Path, page: str) -> Path:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if OURS not in file.read(500):
            raise UsageError(f"{path} is not the launcher's, so it is left alone. Move it to get a report.")
    write_atomically(path, page.encode(errors="replace"))  # a file's name need not be UTF-8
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
        spent=timeline.time_spent(run, timeline.last_step_times(status), step),
        tidied=[
            file
            for attempt in run.attempts
            for file in metric_files.history(status.folder.attempt(attempt.number))
            if file.aside or file.was
        ],
        notes=[record for record in run.records if isinstance(record, Noted)],
    )
    written = _save(status.folder.report, page)
    if run.ended and run.opened and run.opened.swept:
        measure(status)  # now, or the sweep's last run would have to read the files of all
    return written


def write_sweep(root: Path, statuses: list[Status]) -> Path:
    shared = sweep_results.shared_files(statuses)
    results = sweep_results.results(statuses, root, shared)
    keys, common = sweep_results.settings(results)
    names = sweep_results.columns(results)
    columns = names[: sweep_results.MOST_COLUMNS]
    counts = Counter(result.standing for result in results)
    finished = [result for result in results if result.row.state == "succeeded"]
    drawn = (place for place, result in enumerate(results) if result.curve)
    script = (TEMPLATES / "sweep.js").read_text()
    page = template("sweep.html").render(
        name=root.name,
        tally=overview.states(statuses),
        standings=sweep_results.STANDINGS,
        counts={standing: counts[standing] for standing in sweep_results.STANDINGS if counts[standing]},
        results=results,
        keys=keys,
        common=common,
        columns=columns,
        left_out=len(names) - len(columns),
        shared=shared,
        extremes=[(name, ends) for name in columns if (ends := sweep_results.extremes(results, name))],
        plot=sweep_chart.plot([each.curve for each in results], [each.is_final for each in results]),
        palette=sweep_chart.PALETTE,
        tints=dict(zip(drawn, sweep_chart.PALETTE, strict=False)),
        doubts=sweep_advice.grouped(results, lambda result: result.doubts),
        changes=sweep_advice.grouped(finished, lambda result: map(wording.sentence, result.changes)),
        causes=sweep_advice.causes(results, keys),
        unexplained=sweep_advice.grouped(results, sweep_advice.unexplained),
        alike=sweep_advice.alike,
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return _save(RunFolder(root).report, page)


def _sweep_folder(parent: Path) -> Path:
    """The folder above a run, or for a Hydra job the sweep's: `hydra.sweep.subdir` may be several deep."""
    launches = (read_run(folder).opened for folder in find_runs(parent)[:1])
    if any(opened and hydra_job.is_job(opened.arguments) for opened in launches):
        return next((each for each in (parent, *parent.parents) if (each / "multirun.yaml").exists()), parent)
    return parent


def write_sweep_if_over(parent: Path) -> None:
    """Write the report of the sweep that has runs in this folder, if all its runs have ended.

    Each run calls this as it ends, because on a cluster no other process is left to do it.
    """
    root = _sweep_folder(parent)
    statuses: list[Status] = []
    for folder in reversed(find_runs(root)):  # the last elements are the likeliest to be waiting
        run = read_run(folder)
        if not run.ended:
            return
        statuses.insert(0, Status(folder, run, run.state))
    if not os.path.exists(RunFolder(root).ledger):
        write_sweep(root, statuses)
