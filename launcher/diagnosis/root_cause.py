"""Ranks the findings, so that a cause beats the errors that follow from it, and builds the `Diagnosis`."""

import math
import re

from launcher.diagnosis import device_memory, timeouts
from launcher.diagnosis.advice import BEHIND_NAN, advice
from launcher.diagnosis.catalogue import EXTERNAL, compiled, encode
from launcher.diagnosis.classes import FailureClass
from launcher.diagnosis.findings import Finding
from launcher.diagnosis.last_run import Ending
from launcher.diagnosis.lines import Printed, cut
from launcher.diagnosis.rank_reports import first_task
from launcher.diagnosis.result import Diagnosis, Line, Tier

WIDTH = 400
NAN_STEPS = 3  # steps with a NaN loss, and none without, at the end of a log that shows no error
# Classes and signatures that name no cause. If the loss was NaN just before, the NaN is the cause.
AFTER_NAN = {"bare-assertion", "library-assertion", "loss-keys-differ", "probability-range", "device_assert"}
# The same, but only where the probe saw the NaN: a NaN in a log may be a term that the script leaves out.
AFTER_SEEN_NAN = {"own-check", "exception"}
# A rank that reports one of these is waiting for the one at fault, unless its own transport broke.
BYSTANDERS: set[FailureClass] = {"network", "cancelled", "preempted", "time_limit", "node_failure"}
PATH = re.compile(r"""(?:: |file )['"]([^'"\n]{1,1000})['"]\W{0,2}$""")
ABOUT_FILES: set[FailureClass] = {"checkpoint_corrupt", "disk_full", "io_error", "data_error"}


def find_root_cause(endings: list[Ending], nan_seen: bool = False) -> Diagnosis:
    """Diagnose one job from all its logs. `nan_seen` says that the probe saw a non-finite last loss."""
    findings = [finding for ending in endings for finding in ending.findings]
    if any(ending.finished for ending in endings) and not any(map(_is_final, findings)):
        findings = []
    timeouts.demote_aftermath(findings)
    nan = [
        _line(e.transcript.progress.nan[0], e.transcript.file) for e in endings if e.transcript.progress.nan
    ]
    ranked = sorted((finding for finding in findings if finding.tier < Tier.HINT), key=_precedence)
    if not ranked:
        if any(ending.transcript.progress.nan_steps >= NAN_STEPS for ending in endings):
            summary = "The loss became NaN and stayed so, though nothing was raised."
            return Diagnosis(
                "nan_loss", summary, evidence=nan[:1], advice=advice("nan_loss"), tier=Tier.SYMPTOM
            )
        return Diagnosis("none", "The log shows no failure.", advice=advice("none"), tier=Tier.HINT)

    seen = _best_finding(ranked, endings)
    root = next(
        (f for f in sorted(findings, key=_precedence) if f.explains(seen) and f.cls != seen.cls), seen
    )
    answer = _as_diagnosis(root, seen, ranked)
    answer.rank = _rank(root, seen, endings)
    answer.host = next(
        (h for e in endings for r, h in e.transcript.reports.hosts.items() if r == answer.rank), None
    )
    if (nan or nan_seen) and answer.cls != "nan_loss":
        answer.evidence[:0] = nan[:1]
        if _follows_from_nan(root, nan_seen):
            answer.cls, answer.advice = "nan_loss", advice("nan_loss")
        else:
            answer.related = list(dict.fromkeys([*answer.related, "nan_loss"]))
            answer.advice = BEHIND_NAN.get(answer.cls, answer.advice)
    if answer.cls == "cuda_oom":
        device_memory.refine(answer, root.text, root.raised.frames if root.raised else [])
    return answer


def _follows_from_nan(root: Finding, nan_seen: bool) -> bool:
    names = AFTER_NAN | AFTER_SEEN_NAN if nan_seen else AFTER_NAN
    return (root.cls == "unknown" and root.is_exit) or bool(names & {root.cls, root.signature.name})


def _is_final(finding: Finding) -> bool:
    """Whether it outweighs a line that says training finished."""
    is_late_error = finding.raised is not None and finding.step > 0 and finding.tier == Tier.LIKELY
    return finding.uncaught or finding.is_exit or finding.signature.role == EXTERNAL or is_late_error


def _precedence(finding: Finding) -> tuple[Tier, float]:
    return finding.tier, math.inf if finding.time is None else finding.time


def _best_finding(ranked: list[Finding], endings: list[Ending]) -> Finding:
    """The top finding. Among equals, prefer the rank that torchrun saw fail first."""
    best = ranked[0]
    if best.time is not None:
        return best
    first = {ending.transcript.reports.first_failed for ending in endings} - {None}
    peers = [finding for finding in ranked if (finding.cls, finding.tier) == (best.cls, best.tier)]
    return min(peers, key=lambda finding: (finding.rank not in first, finding.raised is None))


def _rank(root: Finding, seen: Finding, endings: list[Ending]) -> int | None:
    if root.cls == "hang":
        return timeouts.absent_rank(endings)
    reports = [ending.transcript.reports for ending in endings]
    findings = [finding for ending in endings for finding in ending.findings]
    task = first_task(reports, [finding.printed for finding in findings])
    lost_a_peer = {finding.rank for finding in findings if finding.cls == "network"} - {None}
    if root.cls == "network" and root.signature.role == "echo":
        # srun sees every node, unlike torchrun, so the first task to end is the peer that the others lost.
        return task if lost_a_peer and task not in lost_a_peer else None
    if root.cls in BYSTANDERS:
        return root.rank if root.cls == "network" and root.signature.role == "cause" else None
    exits = [finding for finding in findings if finding.is_exit]
    failed = [finding.rank for finding in exits if finding.signature.name == "failure-status"]
    candidates = [
        *(report.reported_rank(seen.printed) for report in reports),
        *((seen.rank, root.rank) if seen.tier < Tier.ECHO or seen.is_exit else (root.rank, seen.rank)),
        *(finding.rank for finding in findings if finding.cls == root.cls),
        *(report.first_failed for report in reports),
        *(report.reported_rank(finding.printed) for report in reports for finding in exits),
        *(rank for rank in (*failed, task) if rank not in lost_a_peer),
        *(report.device_rank(root.printed) for report in reports if exits),
    ]
    return next((rank for rank in candidates if rank is not None), None)


def _as_diagnosis(root: Finding, seen: Finding, ranked: list[Finding]) -> Diagnosis:
    """`seen` is the failure as it appeared, and `root` is what explains it. Often they are the same."""
    frames = [frame for finding in (seen, root) if finding.raised for frame in finding.raised.frames]
    own = next((frame for frame in reversed(frames) if frame.is_users), None)
    if seen.signature.role == "exit":
        own = None  # the traceback is that of torchrun or the like, not of a rank
    evidence = [_line(own.printed, seen.file)] if own else []
    for finding in dict.fromkeys((root, seen)):
        evidence += [_line(line, finding.file, finding) for line in (finding.printed, *finding.context)]
    others = [
        finding for finding in ranked if finding.cls not in (root.cls, "unknown") and finding is not seen
    ]
    echoes = {f.cls: f for f in reversed(others) if f.tier > Tier.LIKELY and f.tier != Tier.DOUBTFUL}
    path = PATH.search(root.text) if root.cls in ABOUT_FILES else None
    return Diagnosis(
        root.cls,
        summary=_clipped(root.context[0].text if root.context else root.text, root),
        where=own.place if own else None,
        path=path[1] if path else None,
        related=list(dict.fromkeys(f.cls for f in others if f.tier <= Tier.LIKELY and not root.explains(f))),
        evidence=sorted(evidence, key=lambda line: (line.file or "", line.number or 0)),
        echoes=list(dict.fromkeys(_clipped(f.text, f) for f in reversed(echoes.values())))[:3],
        advice=root.signature.advice or advice(root.cls),
        facts=list(root.signature.facts),
        time=seen.time,
        tier=min(root.tier, seen.tier),
    )


def _line(printed: Printed, file: str | None, finding: Finding | None = None) -> Line:
    return Line(_clipped(printed.text, finding), printed.number or None, file)


def _clipped(text: str, finding: Finding | None) -> str:
    """Shorten a long line to the part that matched, and blank out control characters."""
    if len(text) > WIDTH:
        data, pattern = encode(text), finding and finding.signature.match
        found = compiled(pattern).search(data) if pattern else None
        start = len(data[: found.start()].decode(errors="ignore")) if found else 0
        text = cut(text, WIDTH, start=0 if start < WIDTH // 2 else start - WIDTH // 4)
    return "".join(character if character.isprintable() else " " for character in text)
