"""Diagnoses an attempt that we ran ourselves, where the probe and the exit status add to the text."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.diagnosis import device_memory, log_files, transcript
from launcher.diagnosis.advice import BEHIND_NAN, advice
from launcher.diagnosis.catalogue import Catalogue, Signature, load
from launcher.diagnosis.excerpt import Passage
from launcher.diagnosis.findings import Finding
from launcher.diagnosis.last_run import Ending, ending
from launcher.diagnosis.lines import Printed
from launcher.diagnosis.result import Diagnosis, Tier
from launcher.diagnosis.root_cause import find_root_cause
from launcher.diagnosis.text import NotText
from launcher.diagnosis.transcript import Transcript
from launcher.shared.events import Event, ExceptionRaised, Fact, NonFinite, RankExited, RankStarted, of_type
from launcher.util.errors import UsageError

__all__ = ["NodeEvidence", "advice", "combine", "examine"]


NON_FINITE = Signature("probe-non-finite", "launcher", "nan_loss")
OUT_OF_MEMORY = Signature("oom-counter", "Linux", "host_oom", explains=("killed", "unknown", "worker-died"))
# The exit of a rank or a worker. A signal to torchrun itself is worded otherwise, and is meant for the run.
TERMINATED = re.compile(r"(?<!Signals\.)SIGTERM|<Signals\.SIGTERM|-15\b|signal: Terminated")
TERMINATED_ADVICE = "Something outside the run sent a rank SIGTERM. To end a run, use `launch stop`."
DEATHS = ("killed", "host_oom", "native_crash")
SILENT_DEATH = "died with no error of its own, as it does when it is killed."
_LIGHTNING_CHILD = re.compile(r"Child process with PID (\d{1,9}) terminated")
EXITED = Signature("exit-status", "launcher", "unknown", "exit")


@dataclass
class NodeEvidence:
    """What one node knows after a failure: its logs, its ranks' events and the exit status."""

    host: str
    exit_code: int | None  # None: we ended the command
    streams: list[tuple[int | None, Path]] = field(default_factory=list)  # by rank; None for the node's own
    events: list[Event] = field(default_factory=list)
    oom_killed: bool = False
    signatures: list[str] = field(default_factory=list)  # the user's files, or folders of them
    died: list[int] = field(default_factory=list)  # the first ranks that were gone without a word


def examine(node: NodeEvidence) -> Diagnosis:
    try:
        catalogue = load(node.signatures)
    except UsageError:  # preflight passed it, so it was edited since, and that must not cost the run
        catalogue = load()
    witnessed = [finding for event in _last_exceptions(node.events) for finding in _raised(event, catalogue)]
    witnessed += [_non_finite(event) for event in of_type(node.events, NonFinite)]
    endings = [_stream(rank, path, node, witnessed, catalogue) for rank, path in node.streams]
    endings.append(Ending(Transcript(), [*witnessed, *_exit(node, catalogue)]))

    facts = [event.name for event in of_type(node.events, Fact)]
    answer = find_root_cause(endings, nan_seen="nonfinite_loss" in facts)
    if node.exit_code is None and not any(f.tier < Tier.HINT for e in endings for f in e.findings):
        answer = find_root_cause([])  # a NaN in the text alone is no failure of this node's
    if answer.cls == "cancelled" and TERMINATED.search(answer.summary):
        answer.cls, answer.advice = "killed", TERMINATED_ADVICE
        first = (each.transcript.reports.first_failed for each in endings)
        answer.rank = next((rank for rank in first if rank is not None), None)
    answer = _with_dead_rank(answer, node, endings)
    answer.host = node.host if answer.cls != "none" else None
    answer.facts = list(dict.fromkeys([*answer.facts, *facts]))
    if answer.cls == "cuda_oom":
        device_memory.heed_probe(answer)
    return answer


def _with_dead_rank(answer: Diagnosis, node: NodeEvidence, endings: list[Ending]) -> Diagnosis:
    """Name the rank that died first, where nothing like torchrun's report has, and the rest is an echo."""
    if child := _LIGHTNING_CHILD.search(answer.summary):  # it is the parent's line, and gives a local rank
        ranks = [each.rank for each in of_type(node.events, RankStarted) if each.pid == int(child[1])]
        answer = replace(answer, rank=ranks[-1]) if ranks else answer
    if len(node.died) != 1 or answer.rank is not None or node.exit_code == 0:
        return answer
    (rank,) = node.died
    if answer.cls in DEATHS:
        return replace(answer, rank=rank)
    has_spoken = any(f.rank == rank and f.tier < Tier.HINT for each in endings for f in each.findings)
    if answer.tier < Tier.ECHO or has_spoken:
        return answer
    summary = f"Rank {rank} {SILENT_DEATH}"
    echoes = [answer.summary] if answer.tier == Tier.ECHO else []
    return Diagnosis("killed", summary, rank=rank, echoes=echoes, advice=advice("killed"), tier=Tier.SYMPTOM)


def combine(diagnoses: list[Diagnosis]) -> Diagnosis:
    """Merge the nodes' diagnoses. The one nearest to a cause wins, and among equals the earliest."""
    failures = sorted(
        (diagnosis for diagnosis in diagnoses if diagnosis.cls != "none"),
        key=lambda d: (
            d.cls == "unknown" and d.tier >= Tier.STATUS,
            d.tier,
            math.inf if d.time is None else d.time,
        ),
    )
    best, *others = failures or [find_root_cause([])]
    related = [*best.related, *(d.cls for d in others if d.tier <= Tier.LIKELY and d.cls != "unknown")]
    related += [cls for other in others for cls in other.related if cls == "nan_loss"]
    echoes = [*best.echoes, *(d.summary for d in others if d.tier > Tier.LIKELY and d.cls != best.cls)]
    return replace(
        best,
        related=[cls for cls in dict.fromkeys(related) if cls != best.cls],
        echoes=list(dict.fromkeys(echoes))[:3],
        facts=list(dict.fromkeys(fact for diagnosis in diagnoses for fact in diagnosis.facts)),
        advice=BEHIND_NAN.get(best.cls, best.advice) if "nan_loss" in related else best.advice,
    )


def _last_exceptions(events: list[Event]) -> list[ExceptionRaised]:
    """Each rank's fatal exception or, if it was ended before that was clear, the one it was handling."""
    last: dict[int, ExceptionRaised] = {}
    for event in events:
        if event.rank in last and last[event.rank].fatal:
            continue
        if isinstance(event, ExceptionRaised):
            last[event.rank] = event
        elif isinstance(event, RankExited):
            last.pop(event.rank, None)
    return list(last.values())


def _raised(event: ExceptionRaised, catalogue: Catalogue) -> list[Finding]:
    text = event.traceback or f"{event.type}: {event.message}"
    found = transcript.read([Passage(text, 1, 0)], catalogue, rank=event.rank).findings
    exceptions = [finding for finding in found if finding.raised]
    for finding in exceptions[-1:]:
        finding.uncaught, finding.time = event.fatal, event.time
        if finding.tier in (Tier.CAUSE, Tier.LIKELY):
            finding.tier = Tier.CAUSE if event.fatal else Tier.DOUBTFUL
        _unnumber(finding)
    return exceptions[-1:]


def _unnumber(finding: Finding) -> None:
    """Drop the line numbers of a finding whose text came from the probe, and not from a file."""
    finding.printed = finding.printed._replace(number=0)
    finding.context = [line._replace(number=0) for line in finding.context]
    for frame in finding.raised.frames if finding.raised else []:
        frame.printed = frame.printed._replace(number=0)


def _non_finite(event: NonFinite) -> Finding:
    finding = _known(NON_FINITE, f"Non-finite at step {event.step}: {event.what}", Tier.CAUSE)
    finding.rank, finding.time = event.rank, event.time
    return finding


def _known(signature: Signature, text: str, tier: Tier) -> Finding:
    return Finding(signature, Printed(text, 0, "", None), tier, uncaught=True)


def _exit(node: NodeEvidence, catalogue: Catalogue) -> list[Finding]:
    findings = []
    if node.oom_killed:
        findings.append(
            _known(OUT_OF_MEMORY, "The kernel killed a process for lack of memory.", Tier.EXTERNAL)
        )
    if node.exit_code:
        text = f"The command ended with exit code {node.exit_code}."
        signals = transcript.read([Passage(text, 0, 0)], catalogue).findings
        findings += signals or [_known(EXITED, text, Tier.STATUS)]
    return findings


def _stream(
    rank: int | None, path: Path, node: NodeEvidence, witnessed: list[Finding], catalogue: Catalogue
) -> Ending:
    """The evidence in one log file, without the exceptions that the probe has reported itself."""
    read = Transcript()
    with suppress(OSError, NotText), path.open("rb") as file:
        read = log_files.read(file, catalogue, path.name, rank)
    findings = ending(read).findings
    if node.exit_code is None:  # we did the killing, so only what a rank died of by itself counts
        findings = [
            f for f in findings if f.cls not in ("cancelled", "killed") and (f.uncaught or not f.raised)
        ]
    elif node.exit_code == 0:  # a wrapper script may have swallowed its trainer's status
        findings = [f for f in findings if f.is_exit or (f.uncaught and not _is_one_liner(f))]
    events = [event for event in node.events if rank is None or event.rank == rank]
    watched = bool(of_type(events, RankStarted))
    gave_up = any(event.type.endswith("SystemExit") for event in of_type(events, ExceptionRaised))
    known = {finding.text for finding in witnessed}
    is_signalled = not 0 <= (node.exit_code or 0) <= 128
    kept = []
    for finding in findings:
        if finding.raised and finding.text in known:
            _locate(finding, witnessed)
            continue
        is_a_ranks = rank is not None or (is_signalled and not finding.uncaught)  # such as a thread's
        if watched and is_a_ranks and not gave_up and finding.raised and finding.tier <= Tier.LIKELY:
            finding.tier = Tier.DOUBTFUL  # the probe would have seen it, had it been fatal
        kept.append(finding)
    return Ending(read, kept)


def _is_one_liner(finding: Finding) -> bool:
    """Whether `python -c` raised it. Scripts run such checks, and expect some to fail."""
    return bool(finding.raised and finding.raised.frames and finding.raised.frames[0].path == "<string>")


def _locate(printed: Finding, witnessed: list[Finding]) -> None:
    """Gives an exception that the probe saw the file and line numbers at which it was printed."""
    for finding in witnessed:
        if finding.text == printed.text and printed.rank in (None, finding.rank) and finding.file is None:
            finding.file, finding.printed, finding.raised = printed.file, printed.printed, printed.raised
