"""Parallel sweeps on this machine, with real processes. The GPUs are a stand-in for nvidia-smi."""

import json
import os
import signal
import sys

import pytest
from harness import wait_for

# Notes what it was given, waits for its `go`, and fails once if it is told to.
TRAINER = """
echo chatter
echo "$CUDA_VISIBLE_DEVICES" >> seen-$1
until test -e go-$1; do sleep 0.05; done
! rm fail-$1 2>/dev/null
"""
COMMAND = ["sh", "train.sh", "{n}", "{run_dir}"]


@pytest.fixture
def two_gpus(launch):
    (launch.cwd / "train.sh").write_text(TRAINER)
    stand_in = launch.cwd / "stand-in" / "nvidia-smi"
    stand_in.parent.mkdir()
    stand_in.write_text('#!/bin/sh\nfor n in 0 1 2; do echo "GPU $n: Stand-in (UUID: GPU-$n)"; done\n')
    stand_in.chmod(0o755)
    launch.env |= {"PATH": f"{stand_in.parent}:{launch.env['PATH']}", "CUDA_VISIBLE_DEVICES": "2,GPU-0"}
    return launch


def start(launch, *keys, runs="0,1,2,3"):
    sweep = launch.start("-m", f"+vars.n={runs}", "nproc=1", *keys, command=COMMAND)
    wait_for(lambda: seen(launch, 0) and seen(launch, 1))
    return sweep


def seen(launch, n):
    path = launch.cwd / f"seen-{n}"
    return path.read_text().split() if path.exists() else []


def touch(launch, *names):
    for name in names:
        (launch.cwd / name).touch()


def states(launch):
    return [json.loads(line)["state"] for line in launch("status", "--json", "run", check=0).out.splitlines()]


def test_a_gpu_is_kept_across_restarts_and_then_handed_on(two_gpus):
    launch = two_gpus
    sweep = start(launch)
    assert states(launch) == ["running", "running", "pending", "pending"]
    launch("stop", "run/2_n-2", check=0)
    touch(launch, "fail-1", "go-1")
    launch.wait_for(lambda: seen(launch, 3))
    launch("stop", "run/0_n-0", check=0)
    touch(launch, "go-3")
    assert sweep.wait() == 143
    assert [seen(launch, n) for n in range(4)] == [["2"], ["GPU-0", "GPU-0"], [], ["GPU-0"]]
    assert states(launch) == ["cancelled", "succeeded", "cancelled", "succeeded"]
    shown = launch.log.read_text()
    assert "[launch] 3_n-3: Starting on GPU GPU-0." in shown and "run/report.html" in shown.splitlines()[-1]
    assert "chatter" not in shown and "chatter" in launch("logs", "run/3_n-3", check=0).out


def test_ctrl_c_stops_all_and_a_detached_resume_goes_on_in_parallel(two_gpus):
    launch = two_gpus
    sweep = start(launch, runs="0,1,2")
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait() == 130
    assert states(launch) == ["cancelled"] * 3
    wait_for(lambda: not launch.processes())

    launch("resume", "run", "detach=true", check=0)
    wait_for(lambda: len(seen(launch, 0) + seen(launch, 1)) == 4)
    assert states(launch) == ["running", "running", "pending"]
    touch(launch, "go-0", "go-1", "go-2")
    wait_for(lambda: not launch.processes())
    assert states(launch) == ["succeeded"] * 3


def test_nothing_outlives_a_killed_sweep(two_gpus):
    sweep = start(two_gpus, runs="0,1,2")
    sweep.kill()
    sweep.wait()
    wait_for(lambda: not two_gpus.processes())
    assert states(two_gpus) == ["lost"] * 3


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_without_gpus_each_run_has_its_own_cores(launch):
    launch.env["CUDA_VISIBLE_DEVICES"] = ""
    script = "import os; print(*os.sched_getaffinity(0), file=open('cores', 'w'))"
    keys = ["-m", "+vars.n=0,1", "parallel=2", "cwd={run_dir}"]
    said = launch.train(*keys, command=[sys.executable, "-c", script], check=0).err
    first, second = (set(path.read_text().split()) for path in launch.run_dir.glob("*/cores"))
    assert first.isdisjoint(second) == ("of its own" in said)  # two threads may be one core
