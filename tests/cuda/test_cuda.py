"""The launcher on a real GPU, with real NCCL. One GPU is enough. Skipped where there is none."""

import subprocess
import sys
from pathlib import Path

import pytest

from launcher.command.machine import gpus

pytestmark = pytest.mark.skipif(not gpus({}), reason="there is no GPU")
JOB = Path(__file__).with_name("cuda_job.py")


def command(ranks, *arguments):
    start = ["torchrun", "--standalone", f"--nproc-per-node={ranks}"] if ranks else [sys.executable]
    return [*start, JOB, *arguments]


def digest(launch):
    return (launch.cwd / "digest").read_text()


def bare_digest(launch, ranks, *arguments):
    subprocess.run(command(ranks, *arguments), cwd=launch.cwd, env=launch.env, check=True)
    return digest(launch)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(0, ""), (0, "--half --fused"), (0, "--compile"), (2, "--half"), (2, "--fsdp")],
)
def test_a_killed_run_lands_on_its_autosave_with_the_same_weights(launch, ranks, options):
    job = command(ranks, *options.split(), "--fault=kill@45")
    launch.train("autosave.every=10", command=job, check=0)
    run = launch.run()
    assert launch.classes() == ["killed", None]
    assert (run.last.from_step, run.doubts) == (40, [])
    assert run.last.finished.start == "warm", run.last.finished.why_cold
    assert digest(launch) == bare_digest(launch, ranks, *options.split())


def test_a_healthy_run_is_left_alone(launch):
    launch.train(command=command(2, "--half"), check=0)
    assert (launch.classes(), launch.run().doubts) == ([None], [])
    assert digest(launch) == bare_digest(launch, 2, "--half")


def test_a_label_out_of_range_stops_the_run(launch):
    launch.train(command=command(0, "--fault=label@5"), check=1)
    assert launch.classes() == ["index_out_of_range"]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [("--fault=weights@25", "lr_scale"), ("--half --fused --fault=overflow@25 --steps=100", "fp32")],
)
def test_a_divergence_is_cured(launch, options, remedy):
    launch.train("autosave.every=10", command=command(0, *options.split()), check=0)
    assert launch.classes() == ["nan_loss", None]
    assert (launch.run().last.finished.applied, launch.run().doubts) == ([remedy], [])
