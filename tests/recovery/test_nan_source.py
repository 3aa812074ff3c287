"""A NaN that begins on one rank reaches all of them through the gradients."""

from harness import TOY

from launcher.shared.events import LossesFailed
from launcher.supervisor.cross_rank import source_of_nan


def failed_at(*steps):
    events = [LossesFailed(step) for step in steps]
    for rank, event in enumerate(events):
        event.rank = rank
    return events


def test_only_a_rank_that_was_ahead_of_the_others_is_the_source():
    assert source_of_nan(failed_at(23, 23, 22)) == 2
    assert source_of_nan(failed_at(22, 23, 22)) is None
    assert source_of_nan([]) is None


def test_the_rank_whose_loss_failed_first_is_named(launch):
    launch.train("nproc=3", "policy=observe", command=[TOY, launch.out, "--fault=nan@22:2"], check=1)

    diagnosis = launch.run().last.diagnosis
    assert (diagnosis.cls, diagnosis.rank) == ("nan_loss", 2)
