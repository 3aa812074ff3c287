"""Writes the batch script and calls sbatch, through submitit. The only file that uses submitit.

submitit's public `submit` runs its own task runner, which unpickles a function, swallows SIGTERM and guesses
a time-out from the elapsed time. Submitting a plain command takes four of its private methods, so its
version is pinned, and `tests/slurm/test_submitit.py` checks them.
"""

import io
import os
import shlex
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from launcher.executors.slurm.request import Options, flags
from launcher.slurm import allocation
from launcher.util.errors import UsageError


class _Executor(submitit.SlurmExecutor):
    """submitit's executor, with our options in place of its defaults."""

    def __init__(self, folder: str, options: Options) -> None:
        super().__init__(folder)
        # A line break would end an #SBATCH line and start a command; a backslash would be dropped.
        self.arguments = {key: value for key, value in options.items() if not _fits_a_line(str(value))}
        directives = {key: value for key, value in options.items() if key not in self.arguments}
        if any(name.startswith("SBATCH_") for name in os.environ):
            self.arguments = options  # those variables outrank a script, but not the command line
        # Its defaults for these are refused by some sites, or hide the partition's own.
        self.update_parameters(job_name=None, nodes=None, time=None, wckey=None)
        self.update_parameters(use_srun=False, stderr_to_stdout=True)
        self.update_parameters(additional_parameters={"output": "/dev/null"} | directives)

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no SLURM

    def _num_tasks(self) -> int:
        return 1  # submitit's own count needs `nodes`, and serves only its task runner

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        sbatch = ["sbatch", *flags(self.arguments), str(submission_file_path)]
        unset = [f"--unset={name}" for name in allocation.variables()]
        return ["env", *unset, *sbatch] if unset else sbatch


def _fits_a_line(text: str) -> bool:
    return text.isprintable() and "\\" not in text


def text(options: Options, body: str) -> str:
    """The very script that `submit` sends."""
    return _Executor(".", options)._make_submission_file_text(body, uid="")


def command(options: Options, script: Path) -> str:
    return shlex.join(_Executor(".", options)._make_submission_command(script))


def submit(options: Options, body: str) -> str:
    """Returns the job's id."""
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        try:
            return str(_Executor(folder, options)._submit_command(body).job_id)
        except (FailedJobError, FailedSubmissionError, OSError) as error:
            lines = (
                line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()
            )
            raise UsageError(f"sbatch refused the job: {'; '.join(filter(None, lines))}") from error
