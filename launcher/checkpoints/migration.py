"""Converts the first release's `kept/records`, which had one file for each version, to journal records."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator

from ..shared import jsonlines
from . import journal
from .files import Stamp


def records(kept: Path) -> Iterator[tuple[int, float, int, Any]]:
    """Yield (attempt, time, rank, record). That release knew no stages, and took no fingerprints."""
    found = [{**old, "id": path.name} for path in kept.glob("records/[!.]*") for old in jsonlines.read(path)]
    if not found:
        return
    copies = {path.name.split(".")[1]: path for path in kept.glob("[sp]*/step-*")}
    settings = [line for path in kept.parent.glob("attempts/*/probe.json") for line in jsonlines.read(path)]
    first = min(settings, key=lambda line: line["number"], default={"run_dir": str(kept.parent)})
    yield 0, 0.0, -1, journal.Opened(os.path.realpath(first["run_dir"]))
    found.sort(key=lambda old: (old["generation"], old["time"]))
    folders = {os.path.dirname(old["path"]) for old in found}
    last: dict[str, dict[str, Any]] = {}
    for old in found:
        attempt, step, round_ = old["generation"]
        # One segment for each attempt, which goes on from the one before.
        pause, earlier = f"{attempt}.0:{step}:{round_}", last.get("", old)
        if attempt != earlier["generation"][0] or not last:
            yield 0, 0.0, 0, journal.Start(f"{attempt}.0", 1, 0, journal.RESUMED, earlier.get("pause"))
        if attempt and old["stamp"] is None and old["path"] in folders:
            yield 0, old["time"], 0, journal.Made(pause, old["path"])
        if not (attempt and old["stamp"]):
            continue
        is_state = (old["weights"] or old["optimizer"]) and not old["backup"]
        holds = journal.Holds(float(old["weights"]), old["optimizer"]) if is_state else None
        if (before := last.get(old["path"])) and before["id"] in copies:
            yield 0, old["time"], 0, _kept(pause, before, copies.pop(before["id"]))
        yield 0, old["time"], 0, journal.Saved(pause, old["healthy"])
        yield 0, old["time"], 0, journal.Wrote(pause, old["path"], holds, Stamp(*old["stamp"]))
        last[""] = last[old["path"]] = {**old, "pause": pause}
    for path, old in last.items():  # what the script pruned
        if path and old["id"] in copies and old["pause"] != last[""]["pause"]:
            yield 0, old["time"], 0, _kept(last[""]["pause"], old, copies[old["id"]])


def _kept(pause: str, old: dict[str, Any], copy: Path) -> journal.Kept:
    return journal.Kept(pause, old["path"], Stamp(*old["stamp"]), f"{copy.parent.name}/{copy.name}")
