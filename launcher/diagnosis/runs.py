"""Tells what ended a log's last run from what earlier runs said and what the program lived through."""

import re
from dataclasses import dataclass, field

from launcher.diagnosis.findings import Finding
from launcher.diagnosis.model import Tier
from launcher.diagnosis.transcript import Transcript

# Lines of progress after an error that show the run went on. Buffers and other ranks account for some,
# so an error that looks fatal needs more.
OUTLIVES_LIKELY = 3
OUTLIVES_FATAL = 20
JOB = re.compile(r"\*\*\* (?:JOB|STEP) (\d{1,20})")


@dataclass
class Ending:
    transcript: Transcript
    findings: list[Finding] = field(default_factory=list)
    finished: bool = False


def ending(transcript: Transcript) -> Ending:
    run = _last_run(transcript)
    standing = [finding for finding in run if not _outlived(finding, transcript)]
    last_finish = transcript.finishes[-1] if transcript.finishes else None
    finished = last_finish is not None and all(start.order < last_finish.order for start in transcript.starts)

    if standing and min(finding.tier for finding in standing) in range(Tier.SYMPTOM, Tier.HINT):
        # The run failed and nothing recent says why: one rank died long ago, and the others went on.
        if not any(finding.is_exit and finding.tier == Tier.SYMPTOM for finding in standing):
            standing = [f for f in run if f.tier == Tier.CAUSE or not _outlived(f, transcript)]
    elif not finished and all(finding.tier == Tier.HINT for finding in standing):
        # A job goes on for a while after the scheduler's notice.
        standing = [f for f in run if f.tier == Tier.VERDICT or not _outlived(f, transcript)]

    for finding in standing:
        if finding.tier == Tier.LIKELY and finding.is_routine and finding.step == 0 and finding.raised:
            finding.tier = Tier.DOUBTFUL  # such as an optional import that failed at start-up
    return Ending(transcript, _around_verdict(standing), finished)


def _last_run(transcript: Transcript) -> list[Finding]:
    """The findings of the last run that trained or failed. One that has only just begun tells nothing."""
    findings = transcript.findings
    for start in reversed(transcript.starts):
        later = [finding for finding in findings if finding.order > start.order]
        failed = any(f.tier <= Tier.SYMPTOM and not (f.is_routine and f.tier == Tier.LIKELY) for f in later)
        earlier = findings[: len(findings) - len(later)]
        if failed or transcript.progress.steps - start.step >= OUTLIVES_LIKELY or not earlier:
            findings = later
            break

    jobs = [(at, found[1]) for at, finding in enumerate(findings) if (found := JOB.search(finding.text))]
    if earlier_jobs := [at for at, job in jobs if job != jobs[-1][1]]:
        findings = findings[earlier_jobs[-1] + 1 :]

    # Without a banner, a new run shows in a fatal error after the previous run's end.
    alone = not any(finding.is_exit or finding.rank is not None for finding in findings)
    begin, ended = 0, False
    for at, finding in enumerate(findings):
        fatal = finding.uncaught and finding.tier <= Tier.VERDICT
        if ended and fatal and (alone or (finding.tier == Tier.CAUSE and not finding.retold)):
            begin, ended = at, False
        ended = ended or (finding.tier == Tier.CAUSE if alone else finding.signature.name == "failure-status")
    return findings[begin:]


def _outlived(finding: Finding, transcript: Transcript) -> bool:
    steps = transcript.progress.steps - finding.step
    finishes = [finish for finish in transcript.finishes if finish.order > finding.order]
    if any(finish.step > finding.step for finish in finishes) and not finding.is_exit:
        return True
    if finding.uncaught or finding.is_exit or finding.tier == Tier.VERDICT or finding.cls == "hang":
        return steps >= OUTLIVES_FATAL
    # A wrapper script says "done" after a crash too, so that word alone excuses no traceback.
    return steps >= OUTLIVES_LIKELY or (bool(finishes) and not (finding.raised and finding.raised.frames))


def _around_verdict(findings: list[Finding]) -> list[Finding]:
    """Errors after a verdict come from the teardown. A verdict after a failure only clears it away."""
    verdict = next((finding for finding in findings if finding.tier == Tier.VERDICT), None)
    if verdict is None:
        return findings
    failed_before = any(
        finding.order < verdict.order and finding.tier <= Tier.SYMPTOM and finding.cls != verdict.cls
        for finding in findings
    )
    for finding in findings:
        if failed_before and finding.tier == Tier.VERDICT:
            finding.tier = Tier.ECHO
        elif not failed_before and finding.order > verdict.order and finding.tier != Tier.VERDICT:
            finding.tier = max(finding.tier, Tier.ECHO)
    return findings
