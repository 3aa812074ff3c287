"""Real ranks under torchrun that hang, fall out of step, race or lag."""

import sys
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("stalling_job.py")
# No `hang.timeout`: the ranks' idleness decides, as it does by default.
SOON = "hang.patience=6", "hang.startup=6"


def train(launch, *arguments, keys=(), ranks=2, check=0):
    launch.env["GLOO_SOCKET_IFNAME"] = "lo"
    command = ["torchrun", f"--nproc-per-node={ranks}", JOB, *arguments]
    return launch.train(*keys, command=command, check=check), launch.run().attempts[0].diagnosis


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_stuck_rank_is_named_among_ranks_that_spin_and_have_workers(launch, ranks):
    result, hang = train(launch, "sleep", "--spin", "--workers=1", keys=SOON, ranks=ranks)
    assert launch.classes() == ["hang", None]
    assert hang.rank == ranks - 1 and hang.where.endswith("time.sleep(3600)")
    assert "step 10, last did all_reduce #" in hang.positions[0]
    assert all("step 10, waits in all_reduce #" in line for line in hang.positions[1:])
    assert all(line in result.err for line in hang.positions) and launch.run().remedies == {}


def test_a_rank_that_holds_the_gil_is_named_and_gets_no_longer_timeout(launch):
    _, hang = train(launch, "gil", "--timeout=10")
    assert (hang.cls, hang.rank) == ("hang", 1) and "re.match" in hang.where
    assert launch.classes() == ["hang", None] and launch.run().remedies == {}


def test_a_rank_that_is_still_working_gets_a_longer_timeout_at_once(launch):
    _, hang = train(launch, "long-work", "--timeout=8")
    assert hang.rank == 1 and "is working in work_for()" in hang.summary
    assert launch.classes() == ["hang", None] and launch.run().last.finished.applied == ["timeout_scale"]


def test_a_rank_that_is_always_late_to_the_store_gets_a_longer_timeout(launch):
    _, failure = train(launch, "late-start", "--timeout=7")
    assert (failure.cls, failure.rank) == ("rendezvous", 1)
    assert launch.run().last.finished.applied == ["timeout_scale"]


def test_a_stuck_worker_is_named_and_the_loader_goes_on_without_workers(launch):
    _, hang = train(launch, "worker", "--workers=2", keys=SOON)
    assert hang.rank == 1 and hang.where.endswith("with lock:")
    assert launch.classes() == ["hang", None] and launch.run().remedies == {"loader_workers": 0}


def test_a_save_that_hangs_is_ended(launch):
    _, hang = train(launch, "save", keys=SOON)
    assert (hang.rank, launch.classes()) == (1, ["hang", None]) and "Event().wait()" in hang.where


@pytest.mark.parametrize("fault", ["uneven-by-length", "uneven-stream"])
def test_loaders_of_unequal_length_are_cut_to_the_shortest(launch, fault):
    _, desync = train(launch, fault, "--timeout=8")
    assert (desync.rank, launch.classes()) == (1, ["desync", None])
    assert launch.run().last.finished.applied == ["even_loaders"] and not launch.run().doubts
    results = {(launch.cwd / f"done-{rank}").read_text() for rank in (0, 1)}
    assert len(results) == 1 and results.pop().startswith("12 ")


@pytest.mark.parametrize(
    ("fault", "said", "advised"),
    [
        ("leave", "Rank 1 ended the script at step 8", "same step"),
        ("skip", "Rank 1 reached", "skip"),
    ],
)
def test_ranks_that_are_out_of_step_get_one_repeat(launch, fault, said, advised):
    _, desync = train(launch, fault, "--timeout=8", check=1)
    assert (desync.rank, launch.classes()) == (1, ["desync", "desync"])
    assert said in desync.summary and advised in desync.advice and launch.run().remedies == {}


def test_evaluating_through_ddp_on_one_rank_is_ended_long_before_the_timeout(launch):
    _, desync = train(launch, "evaluate", keys=["policy=observe"], check=1)
    assert (desync.cls, desync.rank) == ("desync", 1) and "model(torch.ones(4, 4))" in desync.where
    assert "model.module" in desync.advice


def test_a_race_for_a_folder_gets_a_retry(launch):
    _, failure = train(launch, "race")
    assert (failure.rank, launch.classes()) == (1, ["user_error", None]) and "barrier" in failure.advice


def test_a_rank_that_is_always_slower_is_named(launch):
    result, failure = train(launch, "slow", "--epochs=8")
    assert failure is None and not launch.run().doubts
    assert result.err.count("persistently slower") == 1 and "Warning: rank 1 on " in result.err


LONE = """\
import threading, torch
for batch in torch.utils.data.DataLoader([1]):
    threading.Event().wait()
"""


@pytest.mark.parametrize(
    ("keys", "where"),
    [((), "train.py:3: threading.Event().wait()"), (("setup=sleep 999",), "setup: sleep 999")],
    ids=["lone script", "setup line"],
)
def test_a_start_that_hangs_is_ended(launch, keys, where):
    (launch.cwd / "train.py").write_text(LONE)
    keys = *SOON, "hang.warn=2", "policy=observe", *keys
    result = launch.train(*keys, command=[sys.executable, "train.py"], check=1)
    assert (launch.classes(), launch.run().last.diagnosis.where) == (["hang"], where)
    assert "no progress for a while, before its first step" in result.err


def test_a_silent_command_that_the_probe_does_not_reach_is_left_alone(launch):
    launch.train("hang.patience=1", "hang.startup=1", command=["sleep", "6"], check=0)
    assert launch.classes() == [None]
