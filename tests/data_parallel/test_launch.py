"""A script that DataParallel really fails, through the whole launcher."""

import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("dp.py")


def evaluation(folder):
    return [float(line) for line in (folder / "evaluation.txt").read_text().splitlines()]


def test_goes_on_under_ddp_with_the_same_result(launch):
    import torch

    launch.train("nproc=2", command=["python", SCRIPT], check=0)

    assert launch.classes() == ["data_parallel", None]
    assert launch.run().attempts[-1].began.remedies == {"ddp": True}
    alone = launch.cwd / "alone"
    runpy.run_path(str(SCRIPT))["train"](alone, parallel=False)
    torch.testing.assert_close(
        *(torch.load(out / "model.pt") for out in (launch.out, alone)), atol=1e-8, rtol=0
    )
    assert evaluation(launch.out) == pytest.approx(evaluation(alone), abs=1e-8)  # and each line once
    # Of 23 samples in batches of 10, 10 and 3, rank 0 ran 12: in three passes, for three epochs.
    assert (launch.out / "work.json").read_text() == str(12 * 3 * 3)


def test_falls_back_to_one_device_when_the_batches_differ(launch):
    result = launch.train("nproc=2", "apply=[ddp]", command=["python", SCRIPT, "--own-order"], check=0)

    assert launch.classes() == ["data_parallel", None]
    assert "the ranks' batches differ" in launch.run().attempts[0].diagnosis.summary
    assert "one device" in result.text
    assert len(evaluation(launch.out)) == 3
    assert (launch.out / "work.json").read_text() == str(23 * 3 * 3)
