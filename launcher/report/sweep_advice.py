"""Groups a sweep's runs by what went wrong in them, and says what to do about each cause."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.diagnosis.classes import NEED_A_FIX
from launcher.diagnosis.result import Diagnosis
from launcher.policy import remedies
from launcher.report import wording
from launcher.report.final_advice import parting_advice
from launcher.report.sweep_results import Result

Groups = list[tuple[str, list[Result]]]
_OF_A_MACHINE = ("gpu_hardware", "node_failure", "cuda_error", "network", "native_crash", "hang")
_TOLD_APART_BY_ERROR = (*NEED_A_FIX, "data_error", "unknown")


@dataclass
class Cause:
    """One cause of failure, and the runs that met it."""

    example: Diagnosis
    ended: list[Result] = field(default_factory=list)  # the runs that gave up on it
    others: list[Result] = field(default_factory=list)  # those that went on
    hosts: set[str | None] = field(default_factory=set)
    patterns: list[str] = field(default_factory=list)  # what those runs have in common

    @property
    def needs_a_fix(self) -> bool:
        return bool(self.ended) and self.example.cls in NEED_A_FIX

    @property
    def advice(self) -> Groups:
        """For the runs that gave up. It takes into account what each has tried."""
        return grouped(self.ended, lambda result: [parting_advice(result.status.run)])

    @property
    def cures(self) -> Groups:
        """What the launcher did about it in the runs that went on, and finished."""
        return grouped([each for each in self.others if each.row.state == "succeeded"], self._cure)

    def _cure(self, result: Result) -> list[str]:
        met = [
            each for each, found in wording.setbacks(result.status.run) if _key(found) == _key(self.example)
        ]
        last = met[-1].decision
        added = {
            name: value
            for each in met
            for name, value in (each.decision.remedies if each.decision else {}).items()
            if each.began.remedies.get(name) != value and last and name in last.remedies
        }
        if not added:
            return ["going back" if last and last.action == "rollback" else "a restart"]
        return [f"{' and '.join(remedies.describe(added))} (apply=[{','.join(remedies.spell(added))}])"]


def _shape(text: str) -> str:
    return re.sub(r"\d[\d,.e+-]*", "0", text)


def grouped(found: Iterable[Result], texts: Callable[[Result], Iterable[str]]) -> Groups:
    """Each text with the runs that have it, the commonest first."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in found:
        for text in dict.fromkeys(filter(None, texts(result))):
            groups[text].append(result)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def alike(groups: Groups) -> list[tuple[str, list[Result], list[Result]]]:
    """Merges texts that differ only in their numbers: a text, the runs that have it, and those like them."""
    merged: dict[str, tuple[str, list[Result], list[Result]]] = {}
    for text, runs in groups:
        if _shape(text) in merged:
            merged[_shape(text)][2].extend(runs)
        else:
            merged[_shape(text)] = text, runs, []
    return list(merged.values())


def _key(diagnosis: Diagnosis) -> tuple[str, ...]:
    """Two bugs are two causes, though they are of one class."""
    if diagnosis.cls in _TOLD_APART_BY_ERROR:
        return diagnosis.cls, _shape(diagnosis.summary), diagnosis.where or ""
    return diagnosis.cls, _shape(diagnosis.advice)


def _condition(key: str, met: list[Result], spared: list[Result]) -> tuple[str, Callable[[str], bool]] | None:
    """What the runs that met a cause have for this key, unlike some that finished without it.

    It comes in words, and as a test of a value.
    """
    ours, theirs = ({result.row.swept.get(key, "") for result in runs} for runs in (met, spared))
    if len(ours) == 1:
        is_telling = theirs - ours and (met[3:] or ours.isdisjoint(theirs))
        return (f"{key}={min(ours)}", ours.__contains__) if is_telling else None
    with suppress(ValueError):
        low, high = min(ours, key=float), max(ours, key=float)
        if float(low) > max(map(float, theirs)):
            return f"{key} of {low} or more", lambda value: not _number(value) < float(low)
        if float(high) < min(map(float, theirs)):
            return f"{key} of {high} or less", lambda value: not _number(value) > float(high)
    if ours.isdisjoint(theirs) and len(ours) < min(4, len(met)):
        return f"{key}={' or '.join(sorted(ours))}", ours.__contains__
    return None


def _number(value: str) -> float:
    with suppress(ValueError):
        return float(value)
    return math.nan


def _patterns(cause: Cause, found: list[Result], keys: list[str]) -> list[str]:
    """What the runs that met it have in common. That is an observation, and no proof."""
    met = cause.ended + cause.others
    if wording.is_interruption(cause.example) or not met[1:]:
        return []
    if len(met) == len(found):
        return ["It struck every run, whatever its values."]
    names = {result.row.name for result in met}
    # A run that gave up on something else may never have come so far.
    spared = [each for each in found if each.row.name not in names and each.row.state == "succeeded"]
    conditions = {key: each for key in keys if spared and (each := _condition(key, met, spared))}
    patterns = []
    if conditions:
        words = " and ".join(text for text, _ in conditions.values())
        like = sum(all(holds(r.row.swept.get(k, "")) for k, (_, holds) in conditions.items()) for r in found)
        share = "all" if like == len(met) else f"{len(met):,} of the"
        patterns.append(f"It struck only runs with {words}: {share} {like:,} of that kind.")
    hosts = {host for each in spared if each.status.run.started for host in each.status.run.started.hosts}
    host = cause.example.host
    if cause.example.cls in _OF_A_MACHINE and host and cause.hosts == {host} and hosts - {host}:
        patterns.append(f"It struck only on {host}.")
    return patterns


def causes(found: list[Result], keys: list[str]) -> list[Cause]:
    """The one that ended the most runs comes first. `keys` are the swept ones that vary."""
    known: dict[tuple[str, ...], Cause] = {}
    for result in found:
        run = result.status.run
        fatal = run.last.diagnosis if result.row.state == "failed" and run.last else None
        met = [each for attempt, each in wording.setbacks(run) if attempt.number >= run.first_attempt]
        for key, diagnosis in {_key(each): each for each in met}.items():
            cause = known.setdefault(key, Cause(diagnosis))
            (cause.ended if diagnosis is fatal else cause.others).append(result)
            cause.hosts |= {each.host for each in met if _key(each) == key}
    for cause in known.values():
        cause.patterns = _patterns(cause, found, keys)
    return sorted(
        known.values(),
        key=lambda cause: (-len(cause.ended), wording.is_interruption(cause.example), -len(cause.others)),
    )


def unexplained(result: Result) -> list[str]:
    """Why a run ended, if it has no result and no failed attempt to say why."""
    run, state = result.status.run, result.row.state
    if state in ("lost", "cancelled") or (state == "failed" and not (run.last and run.last.diagnosis)):
        reason = result.status.why or (run.ended.reason if run.ended else "")
        return [f"{wording.OUTCOMES[state]}: {reason}".removesuffix(": ")]
    return []
