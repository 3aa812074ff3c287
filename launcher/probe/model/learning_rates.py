"""Keeps the learning rates of an attempt that ran out of memory, to compare them under `micro_batch`."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ...shared.fileio import write_atomically

if TYPE_CHECKING:
    from ..core import Probe


class Record(NamedTuple):
    factor: float  # of `micro_batch`
    optimizers: int  # how many the script had made, which tells its stages apart
    step: int
    bases: list[float]  # the rates that the optimizers were made with
    rates: list[float]

    @classmethod
    def now(cls, probe: Probe) -> Record:
        made_with = (getattr(each, "defaults", {}).get("lr") for each in _optimizers(probe))
        bases = sorted(rate for rate in made_with if isinstance(rate, float))
        factor = probe.remedies.get("micro_batch", 1.0)
        return cls(factor, probe.stages.built_count, probe.step, bases, current(probe))

    def write(self, probe: Probe) -> None:
        with probe.muting(), suppress(OSError):
            write_atomically(probe.folder.rank(probe.rank, "rates"), json.dumps(self).encode())


def read_earlier(probe: Probe) -> Record | None:
    """The latest record that any rank has left."""
    with probe.muting(), suppress(OSError, ValueError, TypeError):
        paths = probe.folder.path.parent.glob("*/*.rates")
        earlier = (path for path in paths if int(path.parent.name) < probe.settings.number)
        return Record(*json.loads(max(earlier, key=lambda path: int(path.parent.name)).read_bytes()))
    return None


def current(probe: Probe) -> list[float]:
    groups = (group for each in _optimizers(probe) for group in getattr(each, "param_groups", ()))
    return sorted({group["lr"] for group in groups if isinstance(group.get("lr"), float)})


def _optimizers(probe: Probe) -> set[Any]:
    stages = probe.stages
    return {*stages.unused, *(stages.current.optimizers if stages.current else ())}
