"""Real FSDP2 and DeepSpeed jobs on two ranks, with no recipe, through kills and a rollback."""

import os
import re
from pathlib import Path

import pytest

TORCHRUN = ["torchrun", "--nproc-per-node=2"]
HERE = Path(__file__).parent


def moved(launch):
    return [sorted(map(os.path.basename, attempt.began.moved)) for attempt in launch.run().attempts]


def went_through(launch, result, starts):
    assert list(map(int, re.findall(r"^start (\d+)", result.out, re.MULTILINE))) == starts
    assert [attempt.from_step or 0 for attempt in launch.run().attempts] == starts
    assert "Finished at step 70," in result.err


@pytest.mark.parametrize("flags", [[], ["--background"]], ids=["save", "async_save"])
def test_fsdp2_with_distributed_checkpoints(launch, flags):
    result = launch.train("apply=[fp32]", command=[*TORCHRUN, HERE / "fsdp2_job.py", *flags], check=0)
    went_through(launch, result, [0, 10, 20, 40])
    assert launch.classes() == ["killed", "killed", "nan_loss", None]
    assert moved(launch)[:3] == [[], [], ["030"]] and "050" in moved(launch)[3]
    assert "end torch.float32" in result.out and "fp32" in launch.run().last.finished.applied


def test_deepspeed(launch):
    launch.env["DS_ACCELERATOR"] = "cpu"
    handed = "resume_args='--resume {checkpoint}'"
    result = launch.train(handed, command=[*TORCHRUN, HERE / "deepspeed_job.py"], check=0)
    went_through(launch, result, [0, 10, 40])
    assert launch.classes() == ["killed", "nan_loss", None]
    assert moved(launch)[1] == [] and {"global_step50", "latest"} <= set(moved(launch)[2])
    assert launch.run().last.began.checkpoint.path == str(launch.out)
