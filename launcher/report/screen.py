"""The text of `launch status`: one run in full, or many in a table."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from launcher.checkpoints.thinning import spare_bytes
from launcher.policy import remedies
from launcher.report import narration, overview, wording
from launcher.report.summary import checkpoint_time
from launcher.run.quota import log_bytes
from launcher.run.states import ACTIVE
from launcher.run.status_check import Status
from launcher.util.disk import size_of_tree
from launcher.util.terminal import STDOUT, paint, visible
from launcher.util.units import counted, format_bytes, format_duration

LISTED_CAUSES = 4


def _ago(moment: float | None) -> str:
    return f"{format_duration(time.time() - moment)} ago" if moment else ""


def _swept(row: overview.Row) -> str:
    return " ".join(f"{key}={value}" for key, value in row.swept.items())


def _freeable(statuses: list[Status]) -> str:
    spare = autosaves = logs = 0
    for status in statuses:
        if status.state not in ACTIVE:
            with suppress(OSError):  # the run may be another user's
                spare += spare_bytes(status.folder.kept)
                autosaves += size_of_tree(status.folder.autosaves)
                logs += log_bytes(status.folder)
    parts = [
        f"{format_bytes(size)} of {what}"
        for size, what in ((spare, "spare checkpoints"), (autosaves, "autosaves"), (logs, "logs"))
        if size
    ]
    return f"{' and '.join(parts)} could be freed" if parts else ""


def detail(status: Status) -> list[str]:
    run, row = status.run, overview.row(status, status.folder.path)
    progress_parts = [f"step {row.step}" if row.step else "", row.loss and f"loss {row.loss}"]
    if status.state == "running" and status.progress and not run.attempts[-1].finished:
        progress_parts = narration.progress_parts(status.progress)
    lines = [
        ("Reason", status.why or (run.ended.reason if run.ended and status.state != "succeeded" else "")),
        ("Job", row.job_id),
        ("Swept", _swept(row)),
        (
            "Progress",
            ", ".join(filter(None, [f"attempt {row.attempts}" if row.attempts else "", *progress_parts])),
        ),
        ("Saved", _ago(checkpoint_time(status))),
        ("Ended", _ago(run.ended.time) if run.ended else ""),
        ("Remedies", ", ".join(remedies.spell(run.in_force))),
        *narration.history_lines(run, status.state),
        *narration.next_steps(status.folder, run, status.state),
        ("Space", _freeable([status])),
    ]
    state = paint(row.label, narration.colour(run, status.state), STDOUT)
    body = narration.labelled([(label, text) for label, text in lines if text])
    return [f"{visible(narration.short(status.folder.path))}: {state}", *map(visible, body)]


def _cells(row: overview.Row) -> dict[str, str]:
    return {
        "RUN": row.name,
        "STATE": row.label,
        "JOB": row.job_id,
        "SWEPT": _swept(row),
        "TRIES": str(row.attempts),
        "STEP": row.step,
        "LOSS": row.loss,
        "SAVED": _ago(row.checkpoint_time),
        "NUMERICS": row.numerics,
        "NOTE": row.note,
    }


def _colour(row: overview.Row) -> str | None:
    return "yellow" if row.label.endswith(wording.DOUBTED) else narration.STATE_COLOURS.get(row.state)


def _aligned(rows: Sequence[overview.Row], width: int | None) -> list[str]:
    """The rows as aligned lines under a header, without the columns that are empty in every row."""
    table = [{title: " ".join(visible(cell).split()) for title, cell in _cells(row).items()} for row in rows]
    titles = [title for title in table[0] if any(cells[title] for cells in table)]
    table.insert(0, {title: title for title in titles})
    widths = {title: max(cell_len(cells[title]) for cells in table) for title in titles}
    # Only the note is cut to fit: a change to the numerics must never fall off the screen.
    if width and "NOTE" in widths:
        widths["NOTE"] = max(24, width - sum(widths[title] + 2 for title in titles[:-1]))
    lines = []
    for cells, colour in zip(table, [None, *map(_colour, rows)], strict=True):
        fitted = {title: set_cell_size(cells[title], size) for title, size in widths.items()}
        fitted["STATE"] = paint(fitted["STATE"], colour, STDOUT)
        lines.append("  ".join(fitted.values()).rstrip())
    return lines


def table(statuses: list[Status], root: Path, size: os.terminal_size | None) -> list[str]:
    """Fits in `size`, if one is given, by leaving out the runs that least need attention."""
    footer = ["", f"{counted(len(statuses), 'run')}: {overview.tally(statuses)}."]
    fatal = [cause for cause in overview.causes(statuses, root) if cause.ended][:LISTED_CAUSES]
    if fatal:
        footer.append(
            f"Gave up on: {', '.join(f'{cause.example.cls} ×{len(cause.ended)}' for cause in fatal)}."
        )
    if space := _freeable(statuses):
        footer.append(f"{space}.")
    shown = statuses
    if size and len(statuses) > (room := max(5, size.lines - len(footer) - 3)):
        urgency = {state: index for index, state in enumerate(overview.BY_URGENCY)}
        shown = sorted(
            statuses,
            key=lambda status: (
                urgency[status.state],
                not status.run.doubts,
                not status.run.numerics_changed,
            ),
        )[:room]
        footer.insert(0, f"… and {len(statuses) - room:,} more, which --all shows.")
    return _aligned([overview.row(status, root) for status in shown], size.columns if size else None) + footer
