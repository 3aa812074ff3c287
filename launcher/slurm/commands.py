"""Runs SLURM's commands and splits their output."""

import os
import subprocess

TIMEOUT = 60.0
# A user's preferences for these commands would filter or reformat the answers.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_")


class SlurmError(Exception):
    """A command is missing, refused or did not answer. The message is one line."""


def ask(*argv: str, timeout: float = TIMEOUT) -> str:
    """Run a command and return its output. Raises SlurmError."""
    # Some clusters signal every process of a job, and more than once: our question about it included.
    for _ in range(3):
        if (done := _run(argv, timeout)).returncode >= 0:
            break
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{argv[0]} exited with {done.returncode}")
    return done.stdout


def _run(argv: tuple[str, ...], timeout: float) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
    try:
        return subprocess.run(
            argv,
            env=env | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
    except OSError as error:
        raise SlurmError(f"cannot run {argv[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SlurmError(f"{argv[0]} did not answer in {timeout:g} s") from error


def table(*argv: str, columns: int, timeout: float = TIMEOUT) -> list[list[str]]:
    """The rows of an answer with `|` between its columns. Only the last column may hold free text."""
    rows = (line.split("|", columns - 1) for line in ask(*argv, timeout=timeout).splitlines())
    return [[cell.strip() for cell in row] for row in rows if len(row) == columns]
