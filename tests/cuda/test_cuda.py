"""The launcher on a real GPU, with real NCCL, beyond what `scripts/gpu-check` tries. One GPU is enough."""

import json
import subprocess
import sys

import pytest
from harness import ROOT

from launcher.command.machine import gpus
from launcher.supervisor.node import health
from launcher.supervisor.node.interface import Health

pytestmark = pytest.mark.skipif(not gpus({}), reason="there is no GPU")
JOB = ROOT / "scripts" / "gpu_check" / "jobs" / "trainer.py"


def command(ranks, *arguments):
    start = ["torchrun", "--standalone", f"--nproc-per-node={ranks}"] if ranks else [sys.executable]
    return [*start, JOB, *arguments]


def digest(launch):
    return json.loads((launch.cwd / "seen.json").read_text())["digest"]


def bare_digest(launch, ranks, *arguments):
    subprocess.run(command(ranks, *arguments), cwd=launch.cwd, env=launch.env, check=True)
    return digest(launch)


@pytest.mark.parametrize(("ranks", "options"), [(0, ""), (0, "--compile"), (2, "--fsdp")])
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


@pytest.mark.parametrize("options", ["", "--fsdp"])
def test_a_bad_batch_on_one_rank_is_dropped(launch, options):
    launch.train("autosave.every=10", command=command(2, *options.split(), "--fault=batch@25"), check=0)
    assert launch.classes() == ["nan_loss", None]
    assert (launch.run().last.finished.applied, launch.run().doubts) == (["drop_bad_updates"], [])


@pytest.mark.parametrize("options", ["", "--half"])
def test_recomputing_cures_an_oom_with_the_same_weights(launch, options):
    job = ["--rows=8192", "--steps=20", *options.split()]
    launch.train(command=command(0, *job, f"--megabytes={900 if options else 1500}"), check=0)
    assert launch.classes()[0] == "cuda_oom" and "recompute" in launch.run().last.finished.applied
    assert digest(launch) == bare_digest(launch, 0, *job)


@pytest.mark.parametrize(
    ("ranks", "keys", "options"),
    [(2, [], ["--timeout=20"]), (4, ["hang.patience=20", "hang.startup=20"], [])],
    ids=["NCCL aborts", "the launcher ends it"],
)
def test_the_stuck_rank_is_named(launch, ranks, keys, options):
    launch.train(*keys, command=command(ranks, "--fault=stuck@25", *options), check=0)
    hang = launch.run().attempts[0].diagnosis
    assert (launch.classes(), hang.rank) == (["hang", None], ranks - 1)
    assert hang.where.endswith("time.sleep(3600)") and "waits in all_reduce" in hang.positions[1]


def test_a_rank_that_is_still_working_gets_a_longer_timeout(launch):
    launch.train(command=command(2, "--fault=evaluation@25", "--timeout=15", "--steps=200"), check=0)
    assert launch.classes() == ["hang", None] and launch.run().remedies == {"timeout_scale": 3}


def test_a_skipped_batch_is_a_desync(launch):
    launch.train("policy=observe", command=command(2, "--fault=skip@25"), check=1)
    assert (launch.classes(), launch.run().last.diagnosis.rank) == (["desync"], 1)


def test_uneven_loaders_are_cut(launch):
    launch.train(command=command(2, "--uneven"), check=0)
    assert launch.classes() == ["desync", None] and launch.run().last.finished.applied == ["even_loaders"]


def test_a_slow_gpu_is_named(launch):
    assert "Warning: rank 1 on " in launch.train(command=command(2, "--slow"), check=0).err


def test_nvidia_smi_finds_nothing_on_a_healthy_gpu(tmp_path):
    assert health.ask_gpus(tmp_path / "out", lambda: False) == Health()
    assert (tmp_path / "out").read_text().startswith("0, ")
