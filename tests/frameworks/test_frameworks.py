"""Real transformers, Lightning and accelerate jobs, with no recipe, through one NaN recovery on two ranks."""

import itertools
import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STEPS, WARMUP, SAVE_EVERY = 150, 50, 15  # as in problem.py, which imports torch


def recovers(launch, *overrides, command):
    """Each job asks for bf16, so `apply=[fp32]` tests that remedy in the same run."""
    launch.train("nproc=2", "apply=[fp32]", *overrides, command=command, check=0)

    assert launch.classes() == ["nan_loss", None]
    last = launch.run().last
    assert last.began.remedies == {"fp32": True, "lr_scale": 0.5}
    assert {"fp32", "lr_scale"} <= set(last.finished.applied)
    assert (last.finished.resumed, last.finished.step) == (True, STEPS)
    start = last.began.checkpoint.step
    assert start in range(SAVE_EVERY, WARMUP, SAVE_EVERY)  # from before the climb

    for rank in range(2):
        entries = map(json.loads, (launch.cwd / f"steps-{rank}.jsonl").read_text().splitlines())
        first, second = (list(group) for _, group in itertools.groupby(entries, lambda e: e["process"]))
        assert second[0]["from"] == first[start]["from"]
        assert first[WARMUP]["rate"] == pytest.approx(1, rel=0.01)
        scheduled = [min(1, (step + 1) / WARMUP) for step in range(start, STEPS)]
        assert [entry["rate"] for entry in second] == pytest.approx(
            [rate / 2 for rate in scheduled], rel=0.05
        )
        assert all(abs(weight) < 10 for weight in second[-1]["from"][0])
        assert {entry["dtype"] for entry in first + second} == {"torch.float32"}


def test_transformers_trainer(launch):
    recovers(launch, command=["torchrun", "--nproc-per-node=2", HERE / "transformers_job.py"])

    assert (launch.out / f"checkpoint-{STEPS}" / "model.safetensors").exists()


def test_lightning_with_a_new_folder_for_each_attempt(launch):
    recovers(launch, command=[HERE / "lightning_job.py"])

    assert len(list(launch.out.iterdir())) == 2
    assert list(max(launch.out.iterdir()).glob(f"*step={STEPS}.ckpt"))


def test_accelerate_launch(launch):
    # Without MPI, --multi_gpu is accelerate's only way to start several ranks; the job then picks the CPU.
    options = ["--multi_gpu", "--num_processes=2", "--main_process_port={port}", "--mixed_precision=bf16"]
    recovers(launch, command=["accelerate", "launch", *options, HERE / "accelerate_job.py"])

    assert (launch.out / f"step-{STEPS}" / "model.safetensors").exists()
