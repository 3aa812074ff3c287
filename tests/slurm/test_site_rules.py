"""What follows from a site's limits, a job's end time and a container. Needs no cluster."""

import math
import os
import signal
import subprocess
import sys
from datetime import datetime

import pytest

from launcher.command import pyxis
from launcher.config import naming, site_checks
from launcher.config.launch import Launch
from launcher.config.settings import Settings
from launcher.executors.slurm import arrays, time_limit
from launcher.executors.slurm.submission import batches
from launcher.run.plan import Plan
from launcher.slurm import hostlist, relay, site
from launcher.slurm.job_settings import Slurm
from launcher.supervisor.node import oom
from launcher.supervisor.node.reaper import IGNORED_VARIABLE


def plan(run_dir="/runs/a", slurm=None, **fields):
    return Plan("a", run_dir, "/", ["train"], "python", executor="slurm", slurm=slurm or Slurm(), **fields)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["0-4"]),
        (
            {"MaxArraySize": "1001", "SchedulerParameters": "bf_interval=1,max_array_tasks=2"},
            ["0-1", "0-1", "0-0"],
        ),
        ({"MaxArraySize": "0"}, [None] * 5),
    ],
)
def test_a_sweep_is_split_as_the_site_demands(monkeypatch, settings, expected):
    monkeypatch.setattr(site, "settings", lambda: settings)
    launch = Launch([plan(f"/runs/{index}") for index in range(5)], "/runs", sweep=True)

    assert [batch.options.get("array") for batch in batches(launch)] == expected


@pytest.mark.parametrize(
    ("parallel", "expected"),
    [
        (None, [(None, None)] * 3),
        (2, [(2, None), (2, 0), (2, 1)]),
        (5, [(2, None), (3, None), (2, 0)]),
        (8, [(8, None)] * 3),
    ],
)
def test_the_arrays_share_the_limit_on_parallel_runs(parallel, expected):
    assert arrays.turns([3, 3, 2], parallel) == expected


@pytest.mark.parametrize(
    ("end", "began", "expected"), [(3600, 5, 3540), (120, 5, 90), (3600, 3560, 3580), (None, 5, math.inf)]
)
def test_when_a_job_without_a_warning_saves(end, began, expected):
    assert time_limit.due_time(plan(), 0, end, began) == expected


@pytest.mark.parametrize(("tracking", "can_trap"), [("cgroup", True), ("linuxproc", False)])
def test_a_shell_may_trap_its_stop_signal_where_that_is_safe(monkeypatch, tracking, can_trap):
    monkeypatch.setattr(site, "settings", lambda: {"ProctrackType": f"proctrack/{tracking}"})
    monkeypatch.setenv(IGNORED_VARIABLE, "")
    time_limit.shield_commands(plan(stop_signal="SIGUSR2"))

    ignored = set(map(int, os.environ[IGNORED_VARIABLE].split()))
    assert ignored == {signal.SIGUSR1, *([] if can_trap else [signal.SIGUSR2])}
    assert time_limit.warning_signal(plan(stop_signal="SIGUSR2")) == "USR1"


def test_a_requeued_line_finds_its_folder_on_another_node(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("ENVIRONMENT", "BATCH")
    monkeypatch.setattr(naming.socket, "gethostbyname", lambda node: f"10.0.0.{node[-1]}")

    def folder(node, seed=0):
        monkeypatch.setenv("SLURMD_NODENAME", f"gpu{node}")
        rendezvous = ["--rdzv_id", f"{node}234", f"--rdzv_endpoint=10.0.0.{node}:29500"]
        command = ["torchrun", *rendezvous, "train.py", f"--url=tcp://gpu{node}:1", f"--seed={seed}"]
        return naming.default_run_dir("train", Settings(), command, datetime.now())

    assert folder(1) == folder(2) != folder(2, seed=1)


def test_a_list_of_nodes():
    assert hostlist.expand("gpu[09-10,15],login1") == ["gpu09", "gpu10", "gpu15", "login1"]


def test_an_oom_kill_in_another_task_is_seen_under_cgroup_v2(tmp_path, monkeypatch):
    """The files stand in for the kernel's, in the layout of SLURM's plugin."""
    step = "system.slice/slurmstepd.scope/job_7/step_0/user"
    for task in ("task_0", "task_1"):
        (tmp_path / step / task).mkdir(parents=True)
        (tmp_path / step / task / "memory.events").write_text("oom 0\noom_kill 0\n")
    (tmp_path / "own").write_text(f"0::/{step}/task_0\n")
    monkeypatch.setattr(oom, "CGROUPS", tmp_path)
    monkeypatch.setattr(oom, "OWN_GROUPS", tmp_path / "own")
    watch = oom.OomWatch()
    assert not watch.has_killed()
    (tmp_path / step / "task_1" / "memory.events").write_text("oom 0\noom_kill 1\n")
    assert watch.has_killed()


def test_a_container_gets_the_folders_that_the_user_has_not_mounted():
    def mounts(*options):
        return pyxis.mounts(plan(slurm=Slurm(srun=["--container-image=x.sqsh", *options])))

    assert "/runs/a" in mounts()
    assert any(sys.executable.startswith(f"{path}/") for path in mounts()) or pyxis.system_folder()
    assert "/runs/a" not in mounts("--container-mounts", "/data,/runs:/runs")
    with_data = plan(slurm=Slurm(srun=["--container-image=x.sqsh", "--container-mounts=/data:/data"]))
    last = pyxis.adapted(with_data, ["srun", *with_data.slurm.srun])[-1]
    assert "/runs/a:/runs/a" in last and last.endswith(",/data:/data")


def test_the_preflight_names_a_container_that_cannot_work():
    (whole_script,) = site_checks.problems(plan(slurm=Slurm(options={"container-image": "x"})))
    assert "slurm.srun" in whole_script
    elsewhere = plan(slurm=Slurm(srun=["--container-image=x", "--container-workdir=/workspace"]))
    assert "cwd=/workspace" in next(site_checks.problems(elsewhere))


def test_slurms_commands_are_relayed_to_where_they_are(tmp_path):
    (tmp_path / "squeue").write_text('#!/bin/sh\necho "asked $1"\n')
    (tmp_path / "squeue").chmod(0o755)
    task = "from launcher.slurm.commands import ask; print(ask('squeue', '-h'), end='')"
    argv = [sys.executable, "-I", "-S", relay.__file__, "env", "PATH=/nowhere", sys.executable, "-c", task]
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    assert subprocess.check_output(argv, env=env, text=True) == "asked -h\n"
