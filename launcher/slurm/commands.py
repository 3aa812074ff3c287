"""Runs SLURM's commands and splits their output."""

from launcher.slurm import relay

TIMEOUT = 60.0


class SlurmError(Exception):
    """A command is missing, refused or did not answer. The message is one line."""


def ask(*argv: str, timeout: float = TIMEOUT) -> str:
    """Run a command and return its output. Raises SlurmError."""
    # Some clusters signal every process of a job, and more than once: our question about it included.
    for _ in range(3):
        if (done := relay.run(list(argv), timeout)).returncode >= 0:
            break
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{argv[0]} exited with {done.returncode}")
    return done.stdout


def table(*argv: str, columns: int, timeout: float = TIMEOUT) -> list[list[str]]:
    """The rows of an answer with `|` between its columns. Only the last column may hold free text."""
    rows = (line.split("|", columns - 1) for line in ask(*argv, timeout=timeout).splitlines())
    return [[cell.strip() for cell in row] for row in rows if len(row) == columns]
