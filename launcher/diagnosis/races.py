"""Recognises an error about a missing or existing path that may only be a race between ranks."""

import os
import re
from dataclasses import replace

from launcher.diagnosis.result import Diagnosis

MISSING = re.compile(
    r"No such file or directory: '(?P<read>[^']+)'|Parent directory (?P<write>.+) does not exist"
)
ADVICE = (
    "The ranks may race for this path. Make it on one rank and then call dist.barrier(), or make it on every "
    "rank with exist_ok=True. A retry can pass."
)


def consider_race(failure: Diagnosis, cwd: str) -> Diagnosis:
    """For an error that some ranks have raised, and others have not."""
    if failure.cls not in ("user_error", "unknown"):
        return failure
    found = MISSING.search(failure.summary)
    has_appeared = found and os.path.exists(os.path.join(cwd, found["read"] or found["write"]))
    # Rank 0 usually makes the folders, and may have been ended before it got there.
    is_early = found and found["write"] and failure.rank
    if has_appeared or is_early or failure.summary.startswith("FileExistsError"):
        return replace(failure, advice=ADVICE, facts=[*failure.facts, "race"])
    return failure
