"""Reads one log into an ordered list of findings, each with the rank that it came from."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from launcher.diagnosis import lines
from launcher.diagnosis.catalogue import EXTERNAL, Catalogue, Signature
from launcher.diagnosis.excerpt import Passage
from launcher.diagnosis.findings import Finding, from_chain, tier_of
from launcher.diagnosis.lines import Printed
from launcher.diagnosis.marks import Mark
from launcher.diagnosis.progress_lines import ProgressLines
from launcher.diagnosis.rank_reports import RankReports
from launcher.diagnosis.result import Tier
from launcher.diagnosis.tracebacks import Chain, Reader

SURVIVED = re.compile(
    r"(?i:warn|retrying|skipp|ignoring|fall(?:ing|s)? ?back|recover(?:ed|ing)|trying again|reducing|halving)"
    r"|\[W\d{0,4} |^W\d{4} |NCCL INFO|[Cc]aught (?!\w{1,80} in |collective)"
)
CUES = re.compile(r"File |Exception ignored|Error in |^│|above exception|Iteration$|Group: ")
MESSAGE_LINES = 8  # how far below its first line an exception's message may reach
OPENING_LINES = 3  # a job script prints the same first lines each time that it runs
NOT_LETTERS = re.compile(r"[\W\d_]+")
STEPS_PER_BLOCK = 10  # a low guess for the progress in a block that was left out


@dataclass
class Point:
    """A position in a log, as the number of lines and of progress lines before it."""

    order: int
    step: int


@dataclass
class Transcript:
    """All that one log shows: its findings, where runs start and finish, and how training moved."""

    findings: list[Finding] = field(default_factory=list)
    starts: list[Point] = field(default_factory=list)
    finishes: list[Point] = field(default_factory=list)
    progress: ProgressLines = field(default_factory=ProgressLines)
    reports: RankReports = field(default_factory=RankReports)
    file: str | None = None


@dataclass
class _PendingChain:
    """A chain of exceptions and where it began. It becomes a finding at the end, when it is complete."""

    chain: Chain
    at: Point
    rank: int | None
    relayed: bool
    continuations: list[Finding] = field(default_factory=list)


def read(
    passages: Iterable[Passage], catalogue: Catalogue, file: str | None = None, rank: int | None = None
) -> Transcript:
    """Build the transcript of one log. Give `rank` if the whole file is one rank's output."""
    builder = _TranscriptBuilder(catalogue)
    for passage in passages:
        builder.skip(passage.skipped_progress)
        for line in lines.split(passage.text, passage.first_line):
            builder.take(line)
    transcript = builder.close()
    transcript.file = file
    for finding in transcript.findings:
        finding.file = file
        finding.rank = finding.rank if rank is None else rank
    return transcript


class _TranscriptBuilder:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.out = Transcript()
        self.readers: dict[str, Reader] = defaultdict(Reader)
        self.latest: dict[str, _PendingChain] = {}
        self.chains: list[_PendingChain] = []
        self.order = 0
        self.opening: dict[str, bool] = {}  # false for a line that several ranks print
        self.stopped = False  # the scheduler or the launcher has ended a job, and no other has begun since

    @property
    def here(self) -> Point:
        return Point(self.order, self.out.progress.steps)

    def skip(self, progress_blocks: int) -> None:
        self.readers.clear()
        self.out.progress.skip(progress_blocks * STEPS_PER_BLOCK)

    def take(self, line: Printed) -> None:
        self.order += 1
        found = self.catalogue.search(line.text)
        reader = self.readers[line.stream]
        if Mark.REPORT in found:
            self.out.reports.take(line)
        may_belong = not reader.is_idle or Mark.TRACEBACK in found or Mark.EXCEPTION in found
        in_traceback = (may_belong or CUES.search(line.text)) and reader.take(line)
        if in_traceback:
            if reader.since_error == 0:
                self._raised(line, reader.chain)
            # What follows a frame is source code, unless another process got in between.
            found = [e for e in found if isinstance(e, Signature) and e.role in (EXTERNAL, "exit")]
        signatures = [entry for entry in found if isinstance(entry, Signature)]
        if signatures:
            self._matched(line, signatures, reader)
        elif Mark.PROGRESS in found:
            self.out.progress.take(line)
        if Mark.START in found or (not (found or in_traceback) and self._opens_again(line)):
            self.stopped = False
            self.out.starts.append(self.here)
            self.out.progress.restart()
        if Mark.FINISH in found:
            self.out.finishes.append(self.here)

    def _opens_again(self, line: Printed) -> bool:
        """Whether one of the log's first lines comes again after the job has ended."""
        words = NOT_LETTERS.sub("", line.text[:200])
        if self.stopped:
            return self.opening.get(words, False)
        if words in self.opening or (self.order <= OPENING_LINES and len(words) > 5):
            self.opening[words] = words not in self.opening
        return False

    def _raised(self, line: Printed, chain: Chain) -> None:
        latest = self.latest.get(line.stream)
        if latest is None or latest.chain is not chain:
            relayed, rank = self.out.reports.claim_exception()
            latest = _PendingChain(chain, self.here, rank if rank is not None else line.rank, relayed)
            self.latest[line.stream] = latest
            self.stopped = self.stopped or (relayed and rank is not None)
            self.chains.append(latest)
            if chain.is_uncaught and line.rank is None:
                self.out.progress.restart()  # the next run in this file will count the same steps again

    def _matched(self, line: Printed, signatures: list[Signature], reader: Reader) -> None:
        if signatures[0].role == "noise" or self.out.reports.is_about_a_bystander(line):
            return
        for signature in {signature.role: signature for signature in reversed(signatures)}.values():
            if signature.role == "noise":
                continue
            finding = Finding(signature, line, tier_of(signature), self.out.reports.rank_in(line))
            finding.order, finding.step = self.order, self.out.progress.steps
            if not finding.is_exit and finding.cls != "cancelled" and signature.role != EXTERNAL:
                if SURVIVED.search(line.text):
                    finding.tier = Tier.HINT
                elif signature.role == "cause" and reader.since_error <= MESSAGE_LINES:
                    self.latest[line.stream].continuations.append(finding)
            self.stopped = self.stopped or signature.role == EXTERNAL or signature.name == "failure-status"
            self.out.findings.append(finding)

    def close(self) -> Transcript:
        for pending in self.chains:
            finding = from_chain(pending.chain, self.catalogue, pending.continuations, fatal=pending.relayed)
            if finding:
                finding.order, finding.step = pending.at.order, pending.at.step
                finding.relayed = pending.relayed
                finding.rank = self.out.reports.rank_of(finding.printed, pending.rank)
                self.out.findings.append(finding)
        self.out.findings.sort(key=lambda finding: finding.order)
        return self.out
