"""Gathers the evidence on whether one batch has made the model non-finite, or the weights were bad before.

The supervisor adds what the loss curve shows, and concludes whether the fact `bad_batch` holds.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ...shared.events import NanClue
from ..model import fingerprints
from ..model.tensors import are_finite, ranges

if TYPE_CHECKING:
    from ..core import Probe

EXPLODED = 1e6  # no weight in a sound training is as large


def blame(probe: Probe, source: str) -> None:
    if stage := probe.stages.current:
        probe.emit(NanClue(stage.start.stage, source))


def have_exploded(probe: Probe) -> bool:
    ends = (abs(end) for _, *both in ranges(probe.weights.parameters()) for end in both)
    return any(EXPLODED < end < math.inf for end in ends)


def examine_weights(probe: Probe) -> None:
    """Called at a non-finite loss that is known at once, before its update has hidden what came first."""
    if have_exploded(probe) or (probe.weights_finite() is False and _has_finite_state(probe)):
        blame(probe, "model")


def _has_finite_state(probe: Probe) -> bool:
    """Whether the optimizers show that no bad gradient has reached them, as it would have left its mark."""
    optimizers = list(probe.stages.current.optimizers) if probe.stages.current else []
    states = [fingerprints.state(each, fingerprints.parameters(each)) for each in optimizers]
    has_state = all(any(tensor.dim() for tensor in state) for state in states)
    return bool(states) and has_state and all(map(are_finite, states))


def report_at_stop(probe: Probe, what: str) -> None:
    """Called when the probe ends the rank because of `what`."""
    with probe.guard("looking for a bad batch"):
        if probe.weights.finite() is not False:
            if probe.losses.were_nonfinite and ("running_mean" in what or "running_var" in what):
                blame(probe, "loss")
        elif _has_finite_state(probe):
            blame(probe, "model")
        elif not _has_scaler(probe):
            blame(probe, "loss")


def report_at_exception(probe: Probe) -> None:
    """Called when an exception leaves the script, which may be its own answer to a non-finite loss."""
    try:
        probe.losses.read()
        if probe.weights.finite() is not False or _has_finite_state(probe) or _has_scaler(probe):
            return
    except RuntimeError:  # after a CUDA error, every later call raises it again
        return
    blame(probe, "loss" if probe.losses.were_nonfinite else "gradient")


def _has_scaler(probe: Probe) -> bool:
    """Whether a loss scaler is on, which lets no bad gradient through."""
    scaler = probe.watch.skips.scaler
    return bool(scaler and scaler.is_enabled())
