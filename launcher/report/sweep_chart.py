"""Lays out the loss curves of many runs in one plot.

A run's own chart is pygal's. Here each curve must be one small path that the table can colour and hide.
"""

import math
from dataclasses import dataclass

Curve = list[tuple[int, float]]
WIDTH, HEIGHT = 2000, 520  # whole numbers keep the paths short
PALETTE = ("#2563eb", "#ea580c", "#16a34a", "#db2777", "#0891b2", "#9333ea", "#ca8a04", "#92400e")
MOST_POINTS = 20_000  # of all curves together
LOGARITHMIC = 30  # the ratio of the highest loss to the lowest from which the axis is logarithmic


@dataclass
class Plot:
    """SVG paths, and the places and labels of the ticks."""

    paths: list[str]
    ends: list[tuple[int, int] | None]
    steps: list[tuple[int, str]]
    losses: list[tuple[int, str]]
    is_logarithmic: bool
    is_clipped: bool


def _round_numbers(low: float, high: float) -> list[float]:
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    unit *= next(factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 8)
    return [count * unit for count in range(math.ceil(low / unit), math.floor(high / unit) + 1)]


def _powers(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    factors = (1, 3) if last - first < 5 else (1,)
    powers = range(first, last + 1, (last - first) // 8 + 1)
    return [tick for power in powers for factor in factors if low <= (tick := factor * 10.0**power) <= high]


def _bounds(curves: list[Curve], trusted: list[Curve]) -> tuple[float, float]:
    """The range of the loss axis. A divergence is clipped at the top, or it would flatten the rest."""
    low = min(loss for curve in curves for _, loss in curve)
    highest = max(loss for curve in curves for _, loss in curve)
    usual = max(max(curve[0][1], curve[-1][1]) for curve in trusted) if trusted else low
    starts = sorted(curve[0][1] for curve in curves)
    usual = max(usual, starts[len(starts) // 2])
    high = min(highest, usual + (usual - low) / 2) if usual > low else highest
    is_flat = high - low <= max(1e-9 * abs(low), 1e-100)
    return (low - abs(low) / 2 - 1, low + abs(low) / 2 + 1) if is_flat else (low, high)


def plot(curves: list[Curve], are_final: list[bool]) -> Plot | None:
    if not (drawn := [curve for curve in curves if curve]):
        return None
    low, high = _bounds(
        drawn, [curve for curve, is_final in zip(curves, are_final, strict=True) if is_final and curve]
    )
    last = max(6, *(curve[-1][0] for curve in drawn))
    is_logarithmic = low > 1e-100 and high > LOGARITHMIC * low
    scale = math.log if is_logarithmic else float

    def x(step: float) -> int:
        return round(WIDTH * step / last)

    def y(loss: float) -> int:
        return round(HEIGHT * (scale(high) - scale(min(loss, high))) / (scale(high) - scale(low)))

    stride = math.ceil(sum(map(len, drawn)) / MOST_POINTS)
    places = [[(x(step), y(loss)) for step, loss in [*curve[:-1:stride], *curve[-1:]]] for curve in curves]
    return Plot(
        [f"M{' '.join(f'{left} {top}' for left, top in each)}h0" if each else "" for each in places],
        [each[-1] if each else None for each in places],
        [(x(step), f"{step:,.0f}") for step in _round_numbers(0, last)],
        [(y(loss), f"{loss:.6g}") for loss in (_powers if is_logarithmic else _round_numbers)(low, high)],
        is_logarithmic,
        any(loss > high for curve in drawn for _, loss in curve),
    )
