"""Jobs as seen from outside: which are queued, how the others ended, and cancelling one."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.slurm.commands import SlurmError, ask, table
from launcher.util.errors import UsageError

# Any other state, one that a later SLURM adds included, means that the job may yet run.
FINAL = frozenset(
    "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT".split()  # noqa: SIM905
)
_PATIENCE = 20.0
_CLOCK_SLACK = 300.0  # seconds; munge refuses machines whose clocks differ by more


@dataclass
class Job:
    state: str  # PENDING, RUNNING, COMPLETING…
    reason: str = ""  # why it waits


def jobs(job_ids: Iterable[str]) -> dict[str, Job] | None:
    """Those of the jobs that have not finished. None when the scheduler cannot be asked."""
    try:
        return {job_id: job for job_id, job in _remembered(set(job_ids)).items() if job.state not in FINAL}
    except SlurmError:
        return None


def ends(job_ids: Iterable[str]) -> dict[str, str]:
    """The final state of each job that has one. Only SLURM knows that a waiting job was cancelled."""
    wanted = set(job_ids)
    states: dict[str, str] = {}
    with suppress(SlurmError):
        states = {job_id: job.state for job_id, job in _remembered(wanted).items()}
    if forgotten := wanted - set(states):
        with suppress(SlurmError):
            states |= _accounted(forgotten)
    return {job_id: state for job_id, state in states.items() if state in FINAL}


def cancel(*job_ids: str) -> None:
    try:
        ask("scancel", *job_ids)
    except SlurmError as error:
        raise UsageError(f"Cannot cancel job {', '.join(job_ids)}: {error}") from error


def submitted_at(times: dict[str, float]) -> list[str]:
    """Those of the user's unfinished jobs and arrays that were submitted at the time given for their id.

    The time tells a job from a later one with its id. A requeue resets it, so it is not asked of such a job.
    """
    if not times:
        return []
    columns = "ArrayJobID:|,SubmitTime:|,RestartCnt:|,State:"
    try:
        rows = table("squeue", "-ah", f"--user={os.getuid()}", f"--Format={columns}", columns=4)
    except SlurmError as error:
        raise UsageError(f"Cannot look for the jobs that the command has submitted: {error}") from error
    found = {
        job_id
        for job_id, submitted, restarts, state in rows
        if job_id in times and submitted.isdecimal() and (state != "COMPLETING" or restarts != "0")
        if restarts != "0" or abs(int(submitted) - times[job_id]) < _CLOCK_SLACK
    }
    return sorted(found, key=int)


def folders(job_id: str) -> tuple[list[Path], list[Path]]:
    """The job's output files and working folders, as far as SLURM still knows them."""

    def paths(field: str) -> list[Path]:
        wanted = f"--jobs={_arrays({job_id})}"
        for argv in (
            ("squeue", "-ah", "--states=all", f"--Format={field}:", wanted),
            ("sacct", "-nXP", f"--format={field}", wanted),
        ):
            with suppress(SlurmError):
                rows = table(*argv, columns=1, timeout=_PATIENCE)
                if found := [Path(text.replace("%%", "%")) for (text,) in rows if os.path.isabs(text)]:
                    return list(dict.fromkeys(found))
        return []

    return paths("StdOut"), paths("WorkDir")


def _arrays(job_ids: set[str]) -> str:
    return ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))


def _remembered(job_ids: set[str]) -> dict[str, Job]:
    """The jobs that squeue lists. It keeps a finished job for some minutes."""
    if not job_ids:
        return {}
    argv = ("squeue", "-ahr", "--states=all", "--format=%i|%T|%r", f"--jobs={_arrays(job_ids)}")
    try:
        rows = table(*argv, columns=3, timeout=_PATIENCE)
    except SlurmError as error:
        if "Invalid job id" in str(error):  # its answer about a single job that it has forgotten
            return {}
        raise
    return {
        job_id: Job(state, "" if reason == "None" else reason)
        for job_id, state, reason in rows
        if job_id in job_ids
    }


def _accounted(job_ids: set[str]) -> dict[str, str]:
    """The jobs' states according to sacct."""
    argv = ("sacct", "-nXP", "--format=JobID,State", f"--jobs={_arrays(job_ids)}")
    # Elements that never started share one row, `123_[4-9]`. A state may read `CANCELLED by 1000`.
    rows = {
        job_id.partition("[")[0]: state.partition(" ")[0]
        for job_id, state in table(*argv, columns=2, timeout=_PATIENCE)
    }
    return {job_id: rows.get(job_id) or rows.get(job_id.partition("_")[0] + "_", "") for job_id in job_ids}
