"""The results of a sweep's runs, side by side, each with how far it can be trusted."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from launcher.report import logged_metrics, overview, timeline, wording
from launcher.report.measurements import measure
from launcher.report.scalars import Scalar
from launcher.run.status_check import Status

Standing = Literal["clean", "changed", "doubted", "unfinished"]
STANDINGS: dict[Standing, str] = {
    "clean": "finished as asked",
    "changed": "finished with changed numerics",
    "doubted": "finished with doubts",
    "unfinished": "not finished",
}
LOSS, RETURNED = "training loss", "returned"
MOST_COLUMNS = 30


@dataclass
class Result:
    """One run of a sweep."""

    status: Status
    row: overview.Row
    standing: Standing
    changes: list[str]  # to the numerics, of the steps behind the result
    doubts: list[str]
    lost_steps: int
    lost_seconds: float
    curve: list[tuple[int, float]]
    values: dict[str, Scalar]

    @property
    def is_final(self) -> bool:
        """Whether its values are those of a run that finished, with no doubt about it."""
        return self.standing in ("clean", "changed")


class Extreme(NamedTuple):
    """The lowest or highest final value of a metric, and the runs that have it."""

    value: float
    runs: list[Result]
    as_asked: "Extreme | None" = None  # the runner-up among the unchanged runs, if all of these were changed


def _numbers(name: str, value: Any) -> Iterator[tuple[str, Scalar]]:
    if isinstance(value, int | float):
        yield name, Scalar(float(value))
    elif isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(f"{name}[{key}]", item)


def _returned(status: Status) -> dict[str, Scalar]:
    """What the function of a Hydra job has returned."""
    if status.state == "succeeded" and status.run.last:
        with suppress(OSError, ValueError, OverflowError, RecursionError):
            path = status.folder.attempt(status.run.last.number).returned_numbers
            return dict(_numbers(RETURNED, json.loads(path.read_bytes())))
    return {}


def _result(status: Status, root: Path, shared: list[str]) -> Result:
    run, measured = status.run, measure(status)
    changes, doubts = wording.differences(run)[0], wording.warnings(run)
    standing: Standing = "doubted" if doubts else "changed" if changes else "clean"
    values = _returned(status) | ({} if measured.loss is None else {LOSS: Scalar(measured.loss)})
    for name, metric in measured.metrics.items():
        if metric.path not in shared:
            values[f"{name} (logged)" if name in (LOSS, RETURNED) else name] = Scalar(*metric[:2])
    stretches = [each for each in timeline.stretches(run) if each.attempt.number >= run.first_attempt]
    return Result(
        status,
        overview.row(status, root),
        standing if status.state == "succeeded" else "unfinished",
        changes,
        doubts,
        sum(stretch.end - stretch.kept for stretch in stretches),
        timeline.time_spent(run, timeline.last_step_times(status))["lost work"],
        measured.curve,
        values,
    )


def shared_files(statuses: list[Status]) -> list[str]:
    """The files that several runs have written, in which nobody can tell whose a value is."""
    writers = Counter(path for status in statuses for path in logged_metrics.seen_written(status))
    return sorted(path for path, count in writers.items() if count > 1 and os.path.exists(path))


def results(statuses: list[Status], root: Path, shared: list[str]) -> list[Result]:
    """Those that can be trusted come first."""
    found = [_result(status, root, shared) for status in statuses]
    return sorted(found, key=lambda result: list(STANDINGS).index(result.standing))


def columns(found: list[Result]) -> list[str]:
    """The values' names, those that most often decide between runs first."""
    counts = Counter(name for result in found for name in result.values)

    def order(name: str) -> tuple[bool, ...]:
        is_held_out = any(word in name.lower() for word in ("val", "test", "dev"))
        is_rare = counts[name] * 2 < max(counts.values())
        is_constant = len({each.values[name].value for each in found if name in each.values}) == 1
        is_returned = name == RETURNED or (name.startswith(RETURNED) and len(counts) <= MOST_COLUMNS)
        return not is_returned, name != LOSS, is_rare, is_constant, not is_held_out

    return sorted(counts, key=order)


def extremes(found: list[Result], name: str) -> tuple[Extreme, Extreme] | None:
    """The lowest and the highest among the final values, if they differ. Which is better is not known."""
    final = [(each.values[name].value, each) for each in found if each.is_final and name in each.values]
    final = [(value, result) for value, result in final if math.isfinite(value)]
    if len({value for value, _ in final}) < 2:
        return None
    return _extreme(min, final), _extreme(max, final)


def _extreme(choose: Callable[..., float], final: list[tuple[float, Result]]) -> Extreme:
    end = choose(value for value, _ in final)
    runs = [result for value, result in final if value == end]
    clean = [(value, result) for value, result in final if not result.changes]
    return Extreme(end, runs, _extreme(choose, clean) if clean and runs[0].changes else None)


def settings(found: list[Result]) -> tuple[list[str], dict[str, str]]:
    """The swept keys that differ between the runs, and the others with their values."""
    keys = dict.fromkeys(key for result in found for key in result.row.swept)
    varying = [key for key in keys if len({result.row.swept.get(key) for result in found}) > 1]
    return varying, {key: found[0].row.swept[key] for key in keys if key not in varying}
