"""Gathers the evidence on whether one batch has made the model non-finite, or the weights were bad before.

It reports the facts `bad_batch` and `model_at_fault`. The supervisor adds what the loss curve shows.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..model import fingerprints
from ..model.tensors import are_finite, ranges

if TYPE_CHECKING:
    from ..core import Probe

EXPLODED = 1e6  # no weight in a sound training is as large


def have_exploded(probe: Probe) -> bool:
    ends = (abs(end) for _, *both in ranges(probe.weights.parameters()) for end in both)
    return any(EXPLODED < end < math.inf for end in ends)


def examine_weights(probe: Probe) -> None:
    """Called at a non-finite loss that is known at once, before its update has hidden what came first."""
    if have_exploded(probe) or (probe.weights_finite() is False and _has_finite_state(probe)):
        probe.fact("model_at_fault")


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
                probe.fact("bad_batch")
        elif _has_finite_state(probe):
            probe.fact("model_at_fault")
        elif not _has_scaler(probe):
            probe.fact("bad_batch")


def report_at_exception(probe: Probe) -> None:
    """Called when an exception leaves the script, which may be its own answer to a non-finite loss."""
    try:
        probe.losses.read()
        if probe.weights.finite() is not False or _has_finite_state(probe) or _has_scaler(probe):
            return
    except RuntimeError:  # after a CUDA error, every later call raises it again
        return
    probe.fact("bad_batch" if probe.losses.were_nonfinite else "bad_gradient")


def _has_scaler(probe: Probe) -> bool:
    """Whether a loss scaler is on, which lets no bad gradient through."""
    scaler = probe.watch.skips.scaler
    return bool(scaler and scaler.is_enabled())
