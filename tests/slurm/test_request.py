"""From settings to the request for sbatch. Needs no cluster."""

import math
from pathlib import Path

import pytest

from launcher.config import slurm_checks
from launcher.config.launch import Launch
from launcher.executors.slurm import request, sbatch
from launcher.executors.slurm.submission import batches, describe
from launcher.run.plan import Plan
from launcher.slurm import allocation
from launcher.slurm.job_settings import Slurm, megabytes, seconds


def plan(run_dir="/runs/a", name="a", nodes=1, **slurm):
    return Plan(name, run_dir, "/", ["train"], "python", nodes=nodes, executor="slurm", slurm=Slurm(**slurm))


def launch(*plans):
    return Launch(list(plans), "/runs" if plans[1:] else plans[0].run_dir, sweep=bool(plans[1:]))


def directives(text):
    return {line.removeprefix("#SBATCH ") for line in text.splitlines() if line.startswith("#SBATCH")}


def test_only_what_was_asked_for_is_requested():
    assert directives(describe(launch(plan()))) == {
        "--cpus-per-task=1",
        "--job-name=a",
        "--nodes=1",
        "--ntasks-per-node=1",
        "--open-mode=append",
        "--output=/runs/a/supervisor.log",
        "--requeue",
        "--signal=USR2@60",
    }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gpus": "a100:8"}, "--gres=gpu:a100:8"),
        ({"gpus": "8", "gpu_flag": "gpus-per-node"}, "--gpus-per-node=8"),
        ({"gpus": "8", "options": {"gres": "nvme:1"}}, "--gres=gpu:8,nvme:1"),
        ({"constraint": "a100|h100"}, "--constraint='a100|h100'"),
        ({"options": {"exclusive": True}}, "--exclusive"),
        ({"options": {"mail_type": "END,FAIL"}}, "--mail-type=END,FAIL"),
        ({"options": {"nice": 0}}, "--nice=0"),
        ({"time": "1"}, "--signal=USR2@15"),
    ],
)
def test_a_setting_becomes_a_directive(settings, expected):
    assert expected in directives(describe(launch(plan(**settings))))


def test_a_line_break_stays_out_of_the_script():
    (batch,) = batches(launch(plan(name="a\ntouch pwned")))

    assert "pwned" not in sbatch.text(batch.options, batch.body)
    assert sbatch.command(batch.options, Path("job.sh")) == "sbatch '--job-name=a\ntouch pwned' job.sh"


def test_a_setting_outranks_the_shells_sbatch_variables(monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "cpu")

    assert "--partition=gpu" in describe(launch(plan(partition="gpu"))).splitlines()[0].split()


def test_a_sweep_is_one_array_for_each_size_of_job():
    plans = [plan(f"/runs/{index}", nodes=nodes, parallel=2) for index, nodes in enumerate([1, 2, 1, 1])]

    found = [(batch.options["nodes"], batch.options["array"]) for batch in batches(launch(*plans))]
    assert found == [("1", "0-2%2"), ("2", "0-0%2")]


def test_more_memory_scales_the_request():
    assert request.resources(plan(mem="1.5G"), memory_scale=2)["mem"] == "3072M"


def test_sizes_and_times_are_read_as_slurm_reads_them():
    assert [megabytes(text) for text in ("500", "64G", "1tb", "lots")] == [500, 65536, 2**20, None]
    times = {
        "90": 5400,
        "1:30": 90,
        "4:00:00": 14400,
        "2-1": 176400,
        "1-0:30": 88200,
        "0": math.inf,
        "4h": None,
    }
    assert {text: seconds(text) for text in times} == times


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"time": "4h"}, "slurm.time"),
        ({"mem": "lots"}, "slurm.mem"),
        ({"gpus": "a100"}, "slurm.gpus"),
        ({"gpu_flag": "gpus"}, "slurm.gpu_flag"),
        ({"parallel": 0}, "slurm.parallel"),
        ({"time": "1", "warning": 90}, "slurm.warning"),
        ({"options": {"ntasks_per_node": 8}}, "nproc"),
        ({"options": {"a\nb": 1}}, "long name"),
    ],
)
def test_a_wrong_setting_is_named(settings, named):
    (problem,) = slurm_checks.missing(plan(**settings), dry_run=True)

    assert named in problem


def test_no_sbatch_is_one_problem(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    (problem,) = slurm_checks.missing(plan())
    assert "no sbatch" in problem


def test_inside_an_array_element(monkeypatch):
    for name, value in {
        "JOB_ID": "7",
        "ARRAY_JOB_ID": "7",
        "ARRAY_TASK_ID": "2",
        "CONF": "/slurm.conf",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    too_large = plan(nodes=2)
    too_large.executor = "local"

    assert allocation.job_id() == "7_2"
    assert slurm_checks.missing(too_large) == ["nodes=2, but job 7_2 has 1."]
    submission = sbatch.command({}, Path("job.sh"))
    assert "--unset=SLURM_ARRAY_TASK_ID" in submission
    assert "SLURM_CONF" not in submission
