"""Draws the loss of all attempts as one SVG chart without JavaScript."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from xml.etree import ElementTree

import pygal
from pygal.etree import etree
from pygal.style import Style

from launcher.report.timeline import Stretch
from launcher.report.wording import is_interruption
from launcher.shared.loss_curve import last_stage, read_losses
from launcher.shared.paths import RunFolder

Point = tuple[int, float]

BUCKETS = 300  # across the whole run; each is drawn as its lowest and its highest point
LARGEST = 1e100  # beyond this, as for NaN, there is no point to draw
COLOURS = {"kept": "#2563eb", "abandoned": "#a1a1aa", "rollback": "#d97706", "failure": "#dc2626"}


@dataclass
class Curve:
    """One attempt's losses, split into the steps that were kept and those that were rolled back."""

    stretch: Stretch
    kept: list[Point]
    abandoned: list[Point]


def thin(points: list[Point], size: int) -> list[Point]:
    """Keeps both ends and the extremes of every `size` points, so that a spike of one step stays in view."""
    if size <= 2 or len(points) <= 2:
        return points
    chosen = {0, len(points) - 1}
    for start in range(0, len(points), size):
        losses = [loss for _, loss in points[start : start + size]]
        chosen |= {start + losses.index(min(losses)), start + losses.index(max(losses))}
    return [points[index] for index in sorted(chosen)]


def curves(folder: RunFolder, stretches: list[Stretch]) -> list[Curve]:
    recorded = [
        last_stage(read_losses(folder.attempt(stretch.attempt.number).curve)) for stretch in stretches
    ]
    size = math.ceil(sum(map(len, recorded)) / BUCKETS)
    found = []
    for stretch, points in zip(stretches, recorded, strict=True):
        points = [point for point in points if abs(point[1]) < LARGEST]
        split = len(points)
        if stretch.kept < stretch.end:
            split = bisect_right(points, stretch.kept, key=lambda point: point[0])
        abandoned = points[max(0, split - 1) :] if split < len(points) else []
        found.append(Curve(stretch, thin(points[:split], size), thin(abandoned, size)))
    return found


def _bounds(found: list[Curve]) -> tuple[float, float]:
    """The range of the loss axis. A divergence is clipped at the top, or it would flatten the rest."""
    losses = sorted(loss for curve in found for _, loss in curve.kept + curve.abandoned)
    kept = [loss for curve in found for _, loss in curve.kept] or losses
    low, usual = losses[0], losses[len(losses) * 9 // 10]
    start = max(kept[0], usual)
    high = min(losses[-1], start + 3 * (start - low)) if start > low else losses[-1]
    return (low, high) if high - low > 1e-9 * abs(low) else (low - abs(low) / 2 - 1, low + abs(low) / 2 + 1)


def loss_chart(folder: RunFolder, stretches: list[Stretch]) -> str | None:
    """The SVG, or None if no loss was recorded. It holds none of the user's text, so it needs no escaping."""
    found = curves(folder, stretches)
    if not any(curve.kept or curve.abandoned for curve in found):
        return None
    low, high = _bounds(found)
    series: list[tuple[str, list[Point], int]] = []
    series += [("kept", curve.kept, 0) for curve in found]
    series += [("abandoned", curve.abandoned, 0) for curve in found]  # on top: a restart often retraces it
    for curve in found:
        attempt, drawn = curve.stretch.attempt, curve.abandoned or curve.kept
        if drawn and attempt.diagnosis and attempt.diagnosis.cls != "cancelled":
            if curve.abandoned:
                series.append(("rollback", [(curve.stretch.kept, curve.abandoned[0][1])], attempt.number))
            if not is_interruption(attempt.diagnosis):
                end = max(curve.stretch.end, drawn[-1][0]), drawn[-1][1]
                series.append(("failure", [end], attempt.number))
    series = [entry for entry in series if entry[1]]

    chart = pygal.XY(
        width=900,
        height=340,
        margin=12,
        js=[],
        show_legend=False,
        x_title="step",
        y_title="loss",
        range=(low, high),
        max_scale=8,
        print_labels=True,
        x_value_formatter=lambda step: f"{step:,.10g}",
        value_formatter=lambda loss: f"{loss:.4g}",
        style=_style([COLOURS[kind] for kind, _, _ in series]),
    )
    for kind, points, number in series:
        clipped = [(step, min(loss, high)) for step, loss in points]
        if kind == "failure":
            chart.add(kind, [{"value": clipped[0], "label": str(number)}], dots_size=6)
        else:
            dot = 5 if kind == "rollback" else 2
            chart.add(kind, clipped, show_dots=len(clipped) == 1, dots_size=dot)
    etree.to_etree()  # or pygal takes lxml wherever that is installed
    svg = chart.render_tree()
    for parent in svg.findall(".//script/.."):
        for script in parent.findall("script"):
            parent.remove(script)
    return ElementTree.tostring(svg, encoding="unicode")


def _style(colours: list[str]) -> Style:
    ink, grid = "#71717a", "#71717a40"  # legible on a light page and on a dark one
    return Style(
        background="transparent",
        plot_background="transparent",
        foreground=ink,
        foreground_strong=ink,
        foreground_subtle=grid,
        guide_stroke_color=grid,
        major_guide_stroke_color=grid,
        font_family="system-ui, sans-serif",
        label_font_size=12,
        major_label_font_size=12,
        title_font_size=13,
        value_label_font_size=14,
        opacity=1,
        stroke_width=1.6,
        dot_opacity=1,
        stroke_opacity=1,
        colors=colours,
        value_colors=colours,
    )
