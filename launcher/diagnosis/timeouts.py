"""Reads the time-outs of collectives: which errors only follow from one, and which rank never came."""

import re

from launcher.diagnosis.findings import Finding
from launcher.diagnosis.last_run import OUTLIVES_LIKELY, Ending
from launcher.diagnosis.result import Tier

COLLECTIVE = re.compile(r"WorkNCCL\((SeqNum=\d{1,20}, OpType=\w{1,40})")
FEWEST_WAITERS = 3  # with fewer, a rank is as likely to have been ended before it could report


def demote_aftermath(findings: list[Finding]) -> None:
    """Make echoes of the errors that a rank meets after its collective has timed out.

    The collective is aborted, so the rank goes on with garbage in its tensors and can fail in any way.
    A rank that did not wait keeps its error: it may have been stuck on its way out, with the cause in hand.
    """
    first = {(wait.file, wait.rank): wait for wait in reversed(_waits(findings))}
    for finding in findings:
        may_follow = finding.tier in (Tier.CAUSE, Tier.LIKELY) and finding.cls != "environment"
        if may_follow and any(_follows(finding, wait) for wait in first.values()):
            finding.tier = Tier.ECHO


def absent_rank(endings: list[Ending]) -> int | None:
    """The one rank that is missing from a collective in which all the others timed out."""
    findings = [finding for ending in endings for finding in ending.findings]
    waits = [(wait.rank, found[1]) for wait in _waits(findings) if (found := COLLECTIVE.search(wait.text))]
    waiters = {rank for rank, _ in waits if rank is not None}
    if len(waiters) < FEWEST_WAITERS or len({collective for _, collective in waits}) > 1:
        return None
    sizes = [ending.transcript.reports.world_size for ending in endings]
    world_size = max([*sizes, *(finding.rank + 1 for finding in findings if finding.rank is not None)])
    return min(set(range(world_size)) - waiters) if world_size == len(waiters) + 1 else None


def _waits(findings: list[Finding]) -> list[Finding]:
    return [f for f in findings if f.signature.name == "collective-timeout" and f.tier == Tier.SYMPTOM]


def _follows(finding: Finding, wait: Finding) -> bool:
    same_process = finding.file == wait.file and (
        finding.rank == wait.rank or None in (finding.rank, wait.rank)
    )
    is_later = (finding.printed.number, finding.order) > (wait.printed.number, wait.order)
    return same_process and is_later and finding.step - wait.step < OUTLIVES_LIKELY
