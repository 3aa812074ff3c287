"""Recognises an error about a missing or existing path that may only be a race between ranks."""

import os
import re
from dataclasses import replace

from launcher.diagnosis.result import Diagnosis
from launcher.shared.events import Event, ExceptionRaised, RankStarted, of_type

MISSING = re.compile(
    r"No such file or directory: '(?P<file>[^']+)'|Parent directory (?P<folder>.+) does not exist"
)
WRITES = re.compile(r"""["'][wax]b?\+?["']|\.(?:save\w{0,20}|write_text|write_bytes|to_csv)\(""")
ADVICE = (
    "The ranks may race for this path. Make it on one rank and then call dist.barrier(), or make it on every "
    "rank with exist_ok=True. A retry can pass."
)


def consider_race(failure: Diagnosis, events: list[Event], cwd: str) -> Diagnosis:
    """Only an error that some ranks have met and others have not can come from a race.

    The result's `path` is the folder that was missing, if another rank has made it since.
    """
    errors = of_type(events, ExceptionRaised)
    met = {each.rank for each in errors if each.type == "FileExistsError" or MISSING.search(each.message)}
    ranks = {each.rank for each in of_type(events, RankStarted)}
    if failure.cls not in ("user_error", "unknown") or not met or met >= ranks:
        return failure
    raced = replace(failure, advice=ADVICE, facts=[*failure.facts, "race"])
    if not (found := MISSING.search(failure.summary)):
        return raced if failure.summary.startswith("FileExistsError") else failure
    if found["file"] and not WRITES.search(failure.where or ""):
        return raced if os.path.exists(os.path.join(cwd, found["file"])) else failure
    folder = os.path.join(cwd, found["folder"] or os.path.dirname(found["file"]))
    if os.path.isdir(folder):
        return replace(raced, path=folder)
    # Rank 0 usually makes the folders, and may have been ended before it got there.
    return raced if failure.rank else failure
