"""Selects the findings that can explain how a log's last run ended.

A log may hold several runs, one appended to another, and errors that the program caught and survived.
"""

import re
from dataclasses import dataclass, field

from launcher.diagnosis.findings import Finding
from launcher.diagnosis.result import Tier
from launcher.diagnosis.transcript import Transcript

# How many progress lines after an error prove that the run survived it. A few may come from buffered output
# or from other ranks, so an error that looks fatal needs more.
OUTLIVES_LIKELY = 3
OUTLIVES_FATAL = 20
FINAL_REPORTS = ("failure-status", "launcher-subprocess", "launcher-command")
JOB = re.compile(r"\*\*\* (?:JOB|STEP) (\d{1,20})")


@dataclass
class Ending:
    """The findings that remain for one log, and whether the log says that training finished."""

    transcript: Transcript
    findings: list[Finding] = field(default_factory=list)
    finished: bool = False


def ending(transcript: Transcript) -> Ending:
    run = _last_run(transcript)
    outlived = {finding for finding in run if _outlived(finding, transcript)}
    # If the program survived a traceback before, it has caught the same one again, even at the log's end.
    caught_before = {_traceback_key(finding) for finding in outlived if not finding.uncaught} - {()}
    outlived |= {
        finding for finding in run if not finding.uncaught and _traceback_key(finding) in caught_before
    }
    standing = [finding for finding in run if finding not in outlived]
    last_finish = transcript.finishes[-1] if transcript.finishes else None
    finished = last_finish is not None and all(start.order < last_finish.order for start in transcript.starts)

    if standing and min(finding.tier for finding in standing) in range(Tier.SYMPTOM, Tier.HINT):
        # The run failed and nothing recent says why: one rank died long ago, and the others went on.
        if not any(finding.is_exit and finding.tier == Tier.SYMPTOM for finding in standing):
            standing = [f for f in run if f.tier == Tier.CAUSE or f not in outlived]
    elif not finished and all(finding.tier == Tier.HINT for finding in standing):
        # A job goes on for a while after the scheduler's notice, but not after a traceback of Ctrl-C.
        standing = [f for f in run if (f.tier == Tier.EXTERNAL and not f.raised) or f not in outlived]

    for finding in standing:
        if finding.tier == Tier.LIKELY and finding.is_routine and finding.step == 0 and finding.raised:
            finding.tier = Tier.DOUBTFUL  # such as an optional import that failed at start-up
    return Ending(transcript, _around_external_stop(standing), finished)


def _last_run(transcript: Transcript) -> list[Finding]:
    return _after_last_end(_of_last_job(_after_last_banner(transcript)))


def _after_last_banner(transcript: Transcript) -> list[Finding]:
    """The findings since the last start banner, ignoring a run that has neither trained nor failed yet."""
    for start in reversed(transcript.starts):
        later = [finding for finding in transcript.findings if finding.order > start.order]
        failed = any(
            (f.tier <= Tier.SYMPTOM and not (f.is_routine and f.tier == Tier.LIKELY)) or f.cls == "killed"
            for f in later
        )
        if failed or transcript.progress.steps - start.step >= OUTLIVES_LIKELY:
            return later
    return transcript.findings


def _of_last_job(findings: list[Finding]) -> list[Finding]:
    jobs = [(at, found[1]) for at, finding in enumerate(findings) if (found := JOB.search(finding.text))]
    earlier = [at for at, job in jobs if job != jobs[-1][1]]
    return findings[earlier[-1] + 1 :] if earlier else findings


def _after_last_end(findings: list[Finding]) -> list[Finding]:
    """The findings of the last run, in a log without start banners.

    A fatal error belongs to a new run if it comes after the previous run's end. That end is the failure
    report of torchrun or the like or, if no such report follows, the previous fatal error.
    """
    last_report = max((at for at, finding in enumerate(findings) if finding.is_exit), default=-1)
    one_process = last_report < 0 and all(finding.rank is None for finding in findings)
    causes: set[str] = set()
    begin, reported = 0, False
    for at, finding in enumerate(findings):
        fatal = finding.tier == Tier.CAUSE and not finding.relayed
        interrupted = finding.uncaught and finding.tier == Tier.EXTERNAL and one_process
        on_its_own = at > last_report and finding.rank is None and causes and finding.text not in causes
        if (fatal and reported) or ((fatal or interrupted) and on_its_own):
            begin, reported, causes = at, False, set()
        reported = reported or finding.signature.name in FINAL_REPORTS
        if finding.tier == Tier.CAUSE:
            causes.add(finding.text)
    return findings[begin:]


def _traceback_key(finding: Finding) -> tuple[str, ...]:
    return (
        (finding.raised.type, *map(str, finding.raised.frames))
        if finding.raised and finding.raised.frames
        else ()
    )


def _outlived(finding: Finding, transcript: Transcript) -> bool:
    """Whether training went on after the finding, so that it cannot be what ended the run."""
    steps = transcript.progress.steps - finding.step
    finishes = [finish for finish in transcript.finishes if finish.order > finding.order]
    if any(finish.step > finding.step for finish in finishes) and not finding.is_exit:
        return True
    if finding.uncaught or finding.is_exit or finding.tier == Tier.EXTERNAL or finding.cls == "hang":
        return steps >= OUTLIVES_FATAL
    # A wrapper script says "done" after a crash too, so that alone does not cancel a traceback.
    return steps >= OUTLIVES_LIKELY or (bool(finishes) and not (finding.raised and finding.raised.frames))


def _around_external_stop(findings: list[Finding]) -> list[Finding]:
    """Demote errors after an external stop, as teardown, or the stop itself if a failure came first."""
    stop = next((finding for finding in findings if finding.tier == Tier.EXTERNAL), None)
    if stop is None:
        return findings
    # srun cancels a step whose task has exited, so before a cancellation even a bare status counts.
    enough = Tier.STATUS if stop.cls == "cancelled" else Tier.SYMPTOM
    earlier = [f for f in findings if f.order < stop.order and f.cls != stop.cls and f.tier <= enough]
    failed_before = any(finding.tier <= Tier.SYMPTOM or finding.is_exit for finding in earlier)
    for finding in findings:
        if failed_before and finding.tier == Tier.EXTERNAL:
            finding.tier = Tier.AFTERMATH
        elif not failed_before and finding.order > stop.order and finding.tier != Tier.EXTERNAL:
            finding.tier = max(finding.tier, Tier.ECHO)
    return findings
