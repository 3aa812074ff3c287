"""What a sweep's report reads from a run's files: its loss curve and its metrics.

Reading them can take seconds, and the report is written again as a search adds runs. So they are kept in the
run's folder, for as long as those files stay the same.
"""

import json
import math
import statistics
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass

import msgspec

from launcher.report import logged_metrics, timeline
from launcher.report.logged_metrics import Metric
from launcher.run.status_check import Status
from launcher.shared.fileio import write_atomically
from launcher.shared.loss_curve import last_stage, read_losses

POINTS = 120  # of a curve
SMOOTHED = 5  # the fewest steps in a point, unless the run is very short
LAST_STEPS = 100  # the final loss is the mean of this many, or of a twentieth of a shorter run
LARGEST = 1e100


@dataclass
class Measurements:
    """A run's curve and final values, without its abandoned steps."""

    stamp: int  # a checksum of the sizes and times of what they were read from
    curve: list[tuple[int, float]]  # each point is the mean of the steps up to it
    loss: float | None
    metrics: dict[str, Metric]


def _kept_losses(status: Status) -> list[tuple[int, float]]:
    """The losses of the last stage, over all attempts."""
    losses: list[tuple[int, float]] = []
    stretches = timeline.stretches(status.run)
    stages = [each.attempt.finished and each.attempt.finished.stage for each in stretches]
    last = next(filter(None, reversed(stages)), None)
    for stretch, stage in zip(stretches, stages, strict=True):
        is_last = stretch is stretches[-1]
        if stage in (last, None) and (is_last or stretch.kept > stretch.start):
            own = last_stage(read_losses(status.folder.attempt(stretch.attempt.number).curve))
            while own and losses and losses[-1][0] >= own[0][0]:
                losses.pop()
            losses += own if is_last else [point for point in own if point[0] <= stretch.kept]
    return losses


def _mean(points: list[tuple[int, float]]) -> float | None:
    finite = [loss for _, loss in points if abs(loss) < LARGEST]
    return statistics.fmean(finite) if finite else None


def _measure(status: Status, parts: list[logged_metrics.Part], stamp: int) -> Measurements:
    losses = _kept_losses(status)
    size = max(1, min(SMOOTHED, len(losses) // 20), math.ceil(len(losses) / POINTS))
    # Counted from the end, where a shorter group would look like a jump.
    groups = (losses[max(0, end - size) : end] for end in reversed(range(len(losses), 0, -size)))
    curve = [(group[-1][0], mean) for group in groups if (mean := _mean(group)) is not None]
    loss = losses[-1][1] if losses else None
    if loss is not None and abs(loss) < LARGEST:
        loss = _mean(losses[-max(1, min(LAST_STEPS, len(losses) // 20)) :])
    return Measurements(stamp, curve, loss, logged_metrics.last_values(status.run, parts))


def measure(status: Status) -> Measurements:
    parts, path = logged_metrics.parts(status), status.folder.path / "measurements.json"
    stamp = zlib.crc32(ascii((len(status.run.records), parts)).encode())
    with suppress(OSError, ValueError, msgspec.ValidationError):
        known = msgspec.convert(json.loads(path.read_bytes()), Measurements)
        if known.stamp == stamp and status.run.ended:
            return known
    measured = _measure(status, parts, stamp)
    if status.run.ended:
        with suppress(OSError):  # the folder may be another user's
            write_atomically(path, json.dumps(asdict(measured)).encode())  # msgspec has no NaN
    return measured
