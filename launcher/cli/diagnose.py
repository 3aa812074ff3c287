"""`launch diagnose`: say why a job ended, from its logs or from a run's ledger."""

import argparse
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher.diagnosis import catalogue, log_files
from launcher.diagnosis.advice import advice
from launcher.diagnosis.classes import CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.shared.paths import RunFolder


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launch diagnose", description="Say why a job ended, from its logs."
    )
    parser.add_argument(
        "logs", nargs="+", metavar="FILE|DIR|-", help="a log, a folder of logs, or - for stdin"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each")
    arguments = parser.parse_intermixed_args(argv)
    signatures = catalogue.load(catalogue.user_folders())

    status = 0
    for source in arguments.logs:
        try:
            for name, answer in _answers(source, signatures):
                print(_as_json(name, answer) if arguments.json else _as_text(name, answer), flush=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            status = 2
            reason = f"Cannot read {error.filename or source}: {error.strerror}."
            print(reason, file=sys.stderr)
            if arguments.json:  # scripts pair the lines with the files that they gave
                print(_as_json(source, Diagnosis("unknown", reason, advice=reason)), flush=True)
    return status


def _answers(source: str, signatures: catalogue.Catalogue) -> Iterator[tuple[str, Diagnosis]]:
    path = Path(source)
    if source != "-" and RunFolder(path).ledger.is_file() and (recorded := _recorded(RunFolder(path))):
        yield source, recorded
    elif source != "-" and (runs := _runs_in(path)):
        for run in runs:
            yield from _answers(str(run), signatures)
    elif source != "-" and path.is_dir():
        for job, files in log_files.jobs(path).items():
            yield (
                f"{source} (job {job})" if job else source,
                log_files.diagnose_files(files, path, signatures),
            )
    else:
        with open(0, "rb", closefd=False) if source == "-" else open(source, "rb") as file:
            yield source, log_files.diagnose_stream(file, signatures)


def _runs_in(folder: Path) -> list[Path]:
    """The run folders directly inside `folder`, as in a sweep.

    Each is diagnosed separately. If they were read as one job's logs, a run that recovered would hide one
    that did not.
    """
    return sorted(child for child in folder.glob("*") if os.path.isfile(RunFolder(child).ledger))


def _recorded(folder: RunFolder) -> Diagnosis | None:
    """The diagnosis in the run's ledger. The supervisor saw hangs and weights, which no log shows."""
    # Imported here, so that diagnosing a plain log starts quickly.
    from launcher.report.final_advice import parting_advice
    from launcher.run.ledger import read_run

    run = read_run(folder)
    if run.state == "cancelled" and run.ended:
        return Diagnosis("cancelled", run.ended.reason, advice=advice("cancelled"))
    if run.state == "failed" and run.ended:
        if run.last and run.last.diagnosis:
            return replace(run.last.diagnosis, advice=parting_advice(run))
        return Diagnosis("unknown", run.ended.reason, advice="Put that right, then `launch resume` the run.")
    if run.last and run.last.finished:
        return run.last.diagnosis or Diagnosis("none", advice="The last attempt did not fail.")
    return None


def _as_json(name: str, answer: Diagnosis) -> str:
    fields = {key: getattr(answer, key) for key in ("rank", "host", "summary", "where", "related", "echoes")}
    evidence = [{"line": line.number, "text": line.text, "file": line.file} for line in answer.evidence]
    return json.dumps(
        {"file": name, "class": answer.cls, **fields, "evidence": evidence, "advice": answer.advice}
    )


def _as_text(name: str, answer: Diagnosis) -> str:
    who = [f"rank {answer.rank}"] if answer.rank is not None else []
    evidence = [
        f"{line.file + ':' if line.file else ''}{str(line.number) + ': ' if line.number else ''}{line.text}"
        for line in answer.evidence
        if line.number or line.text != answer.summary
    ]
    rows = {
        "error": [answer.summary if answer.cls != "none" and answer.summary not in answer.advice else ""],
        "where": [" on ".join([*who, *filter(None, [answer.host])]), answer.where or ""],
        "related": [", ".join(answer.related)],
        "evidence": evidence,
        "echoes": [textwrap.shorten(echo, 160, placeholder="…") for echo in answer.echoes],
        "what to do": [answer.advice],
    }
    width = max(60, min(shutil.get_terminal_size((120, 0)).columns, 160))
    out = [f"{name}: {answer.cls} ({CLASSES[answer.cls]})"]
    for label, values in rows.items():
        for at, value in enumerate(filter(None, values)):
            start = f"  {'' if at else label:<12}"
            if label == "what to do":
                value = textwrap.fill(value, width - len(start), break_on_hyphens=False)
            out.append(start + value.replace("\n", "\n" + " " * len(start)))
    return "\n".join(out) + "\n"
