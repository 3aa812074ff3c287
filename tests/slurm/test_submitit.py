"""What executors/slurm/sbatch.py relies on in submitit's private methods. A stand-in takes sbatch's place."""

import os
import shlex
from pathlib import Path

import pytest

from launcher.executors.slurm import sbatch
from launcher.util.errors import UsageError

OPTIONS = {"job-name": "toy", "nodes": "2", "requeue": True}
BODY = "echo 'our own command'"


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Sets the rest of an `sbatch` that first copies the script that it is given to `received`."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def answer(line):
        copy = f'for last; do :; done; cp "$last" {shlex.quote(str(tmp_path))}/received'
        (tmp_path / "sbatch").write_text(f"#!/bin/sh\n{copy}\n{line}\n")
        (tmp_path / "sbatch").chmod(0o755)

    return answer


def test_the_script_has_our_command_and_none_of_submitits_runner_or_defaults():
    lines = sbatch.text(OPTIONS, BODY).splitlines()
    options = {line.removeprefix("#SBATCH --").partition("=")[0] for line in lines if "#SBATCH" in line}
    assert options == {*OPTIONS, "output", "open-mode", "signal"}
    assert [line for line in lines if line and line[0] != "#"] == ["export SUBMITIT_EXECUTOR=slurm", BODY]


def test_sbatch_gets_that_very_script_and_its_job_id_is_read(answer, tmp_path):
    answer("echo Submitted batch job 4711")
    assert sbatch.submit(OPTIONS, BODY) == "4711"
    assert (tmp_path / "received").read_text() == sbatch.text(OPTIONS, BODY)


def test_submitit_calls_sbatch_through_our_override(answer, tmp_path):
    answer(f'echo "$1" > {shlex.quote(str(tmp_path))}/first; echo Submitted batch job 1')
    sbatch.submit({"comment": "a\\b"}, BODY)  # which cannot stand in an #SBATCH line
    assert Path(tmp_path / "first").read_text().startswith("--comment=a")


def test_a_refusal_is_one_message(answer):
    answer("echo 'sbatch: error: invalid partition specified: gpu' >&2; exit 1")
    with pytest.raises(UsageError, match="^sbatch refused the job: invalid partition specified: gpu$"):
        sbatch.submit(OPTIONS, BODY)
