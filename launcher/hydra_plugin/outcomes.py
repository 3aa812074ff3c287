"""Tells a sweeper how a run ended, in Hydra's terms."""

import shlex
from dataclasses import replace

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException

from launcher.hydra_plugin import returned
from launcher.report.narration import short
from launcher.run.plan import Plan
from launcher.run.status_check import Status

_ENDINGS = {"failed": "gave up", "cancelled": "was cancelled", "lost": "was lost"}


class JobFailed(CompactHydraException):
    """A job whose run did not finish. Hydra prints the message alone, without a traceback."""


def not_waited_for(job: JobReturn) -> JobReturn:
    return replace(job, status=JobStatus.COMPLETED)


def of_run(job: JobReturn, plan: Plan, status: Status | None) -> JobReturn:
    name = shlex.quote(short(plan.run_dir))
    if status is None or not status.run.opened:
        return _failed(job, f"The records of the run {name} have been deleted, and its value with them.")
    run = status.run
    if status.state != "succeeded" or not run.last:
        reason = (run.ended.reason if run.ended else status.why).rstrip(".")
        if status.state == "failed" and run.last and (cause := run.last.diagnosis):
            reason = f"{cause.cls} ({cause.summary}), and {reason}"
        ending = _ENDINGS.get(status.state, f"is {status.state}")
        return _failed(job, f"The run {name} {ending}: {reason}. `launch status {name}` says more.")
    try:
        value = returned.load(status.folder.attempt(run.last.number))
    except Exception as error:
        return _failed(job, f"The run {name} finished, but what it returned cannot be loaded here: {error}")
    return replace(job, status=JobStatus.COMPLETED, _return_value=value)


def _failed(job: JobReturn, message: str) -> JobReturn:
    return replace(job, status=JobStatus.FAILED, _return_value=JobFailed(message))
