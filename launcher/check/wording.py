"""Lays out a check's findings for a terminal."""

import textwrap
from collections.abc import Iterator

from launcher.check.findings import Finding, Findings, State
from launcher.check.observations import Confinement
from launcher.diagnosis.classes import CLASSES
from launcher.util.terminal import STDOUT, paint, visible

_STATES: dict[State, tuple[str, str | None]] = {
    "works": ("yes", "green"),
    "ready": ("ready", "green"),
    "gap": ("NO", "red"),
    "forbidden": ("forbidden", "yellow"),
    "not_seen": ("unknown", "yellow"),
    "not_needed": ("not needed", None),
}
_TITLES = {"nan_watch": "NaN watch", "stop_signal": "stop signal", "checkpoints": "checkpoints"}
_VERDICTS = {"protected": "green", "fails": "red", "gaps": "red", "inconclusive": "yellow"}
_NAME, _STATE = 13, 12  # columns


def text(findings: Findings, width: int) -> str:
    blocks = [
        _protections(findings.protections, width),
        _remedies(findings.remedies, width),
        (line for each in findings.warnings for line in _wrapped(f"Warning: {each}", width)),
        _failure(findings, width),
        _wrapped(" ".join([*findings.notes, confinement(findings.confinement)]), width),
        (
            *(
                paint(line, _VERDICTS[findings.verdict], STDOUT)
                for line in _wrapped(findings.headline, width)
            ),
            *_wrapped(findings.advice, width),
        ),
    ]
    return "\n\n".join(filter(None, map("\n".join, blocks)))


def confinement(how: Confinement) -> str:
    if how.has_overlays:
        files = "All that it wrote went to a scratch folder, which is gone."
    elif how.method == "none":
        files = (
            "It ran unconfined, in a copy of its folders: only Python's own writes were kept from your files."
        )
    else:
        files = "It ran in a copy of its folders, which is gone, and the kernel refused writes elsewhere."
    network = {
        "closed": "It had no network.",
        "guarded": "Trackers were off and Python could not connect, but other programs could.",
        "open": "Trackers were off, but it had the network.",
    }
    return f"{files} {network[how.network]}"


def _wrapped(words: str, width: int, lead: str = "", indent: int = 0) -> Iterator[str]:
    """`lead` takes the place of the first line's indentation."""
    lines = textwrap.wrap(
        visible(words), max(30, width - indent), break_long_words=False, break_on_hyphens=False
    )
    for number, line in enumerate(lines):
        yield (lead if lead and not number else " " * indent) + line


def _state(state: State) -> str:
    word, colour = _STATES[state]
    return paint(word, colour, STDOUT) + " " * (_STATE - len(word))


def _protections(protections: list[Finding], width: int) -> Iterator[str]:
    for each in protections:
        lead = _TITLES.get(each.name, each.name).ljust(_NAME) + _state(each.state)
        yield from _wrapped(each.text, width, lead, _NAME + _STATE)
        yield from _wrapped(each.advice, width, indent=_NAME + _STATE)


def _remedies(remedies: list[Finding], width: int) -> Iterator[str]:
    """One row for each state. A gap has its own, as it comes with advice."""
    title = "remedies"
    for state in _STATES:
        reasons: dict[tuple[str, str], list[str]] = {}
        for each in (each for each in remedies if each.state == state):
            reasons.setdefault((each.text, each.advice), []).append(each.name)
        if state == "gap":
            rows = [f"{', '.join(names)}: {why}. {advice}" for (why, advice), names in reasons.items()]
        else:
            rows = ["; ".join(f"{', '.join(names)} ({why})" for (why, _), names in reasons.items())]
        for row in filter(None, rows):
            yield from _wrapped(row, width, title.ljust(_NAME) + _state(state), _NAME + _STATE)
            title = ""


def _failure(findings: Findings, width: int) -> Iterator[str]:
    if failure := findings.diagnosis:
        rows = {
            "cause": f"{failure.cls} ({CLASSES[failure.cls]})",
            "error": failure.summary,
            "where": failure.where,
        }
        for name, words in rows.items():
            yield from _wrapped(words or "", width, name.ljust(_NAME), _NAME)
    for number, line in enumerate(findings.output):
        yield ("" if number else "its output").ljust(_NAME) + visible(line)
