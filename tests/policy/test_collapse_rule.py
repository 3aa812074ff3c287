"""The collapse rule on curves that are drawn, not trained. scripts/bench/collapse.py has the trained ones."""

import math
import pickle
import random

import pytest

from launcher.policy.collapse import STAY, CollapseDetector


def fall(start, end, steps=300):
    return [end + (start - end) * math.exp(-step / 30) for step in range(steps)]


def climb(start, end, steps):
    return [start * (end / start) ** (step / steps) for step in range(steps)]


def noisy(losses, share=0.05):
    draw = random.Random(0)
    return [loss * draw.lognormvariate(0, share) for loss in losses]


def follow(losses, first_step=1):
    """The detector after the whole curve, and the steps at which it alarmed."""
    detector, alarms = CollapseDetector(), []
    for step, loss in enumerate(losses, first_step):
        detector.add(step, loss)
        if detector.collapse():
            alarms.append(step)
    return detector, alarms


LEARNT = fall(2.3, 0.1)

# Each is sound for 300 steps, and then stays at the given level.
COLLAPSES = {
    "to chance": (LEARNT, 2.3),
    "from below zero": (fall(0.2, -1.5), 0.1),
    "all below zero": (fall(-1, -5), -1.2),
    "from near zero": (fall(1e-2, 1e-9), 1e-2),
    "over a high floor": (fall(44, 19), 27.5),
    "to the frequencies of words": ([10.8] * 40 + fall(10.8, 3.3, 260), 7.6),
    "after a resume": ([3.3] * 300, 7.5),
    "a blow-up": (LEARNT, 4e4),
    "a blow-up that never learnt": ([2.3] * 300, 4e4),
    "nearly out of range": (LEARNT, 1e300),
}

HEALTHY = {
    "no losses": [],
    "one loss": [1.0],
    "zeros": [0.0] * 1000,
    "a plain fall": noisy(fall(2.3, 0.1, 2000)),
    "tiny batches": noisy(fall(2.3, 0.3, 20_000), share=1.5),
    "a resume at a lucky batch": [1e-4, *noisy([0.3] * 1000, share=0.5)],
    "noise about zero": [loss - 1 for loss in noisy([1.0] * 5000, share=0.3)],
    "wandering near zero": fall(1, 0, 1000) + [1e-9] * 1000,
    "a resume near zero": [1e-15] * 300 + [1e-9] * 1000,
    "a spike that heals": noisy(LEARNT + [5.0] * 100 + LEARNT),
    "a blow-up that heals": noisy([2.3] + [1e5] * 50 + LEARNT),
    "slow healing": noisy(LEARNT + climb(2, 0.1, 1000)),
    "bad batches at the end": noisy(LEARNT + [5.0] * 10),
    "a setback that keeps most of the gain": noisy([2.5] * 40 + fall(2.5, 0.55) + [1.2] * 300),
    "a curriculum": noisy(fall(1.5, 0, 200) + [0.16] * 150 + [0.67] * 300),
    "a growing return": noisy(climb(15, 45, 80) + [45] * 500),
    "growing value targets": noisy(fall(1, 0.15) + climb(0.15, 1.5, 4000)),
}


@pytest.mark.parametrize(("sound", "after"), COLLAPSES.values(), ids=COLLAPSES)
@pytest.mark.parametrize("first_step", [1, 70_001])
def test_a_collapse_is_found_while_the_run_goes_on(sound, after, first_step):
    detector, alarms = follow(noisy(sound + [after] * 400, share=0.02), first_step)
    fault, found = first_step + 299, detector.collapse()
    assert fault + STAY <= alarms[0] <= fault + STAY + 50
    assert fault - 20 <= found.onset <= fault
    assert found.before == pytest.approx(sound[-1], rel=0.5)
    assert found.after == pytest.approx(after, rel=0.1)
    assert detector.collapse(ended=True) == found


@pytest.mark.parametrize("losses", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_curve_draws_no_alarm(losses):
    detector, alarms = follow(losses)
    assert (alarms, detector.collapse(ended=True)) == ([], None)


@pytest.mark.parametrize("fault", range(70, 75))
def test_a_short_stay_counts_only_at_the_end(fault):
    detector, alarms = follow(noisy(fall(6, 0.1, fault) + [4.5] * 40))
    assert alarms == [] and fault - 15 <= detector.collapse(ended=True).onset <= fault


@pytest.mark.parametrize("fault", [1, 3, 8, 12, 22, 27])
def test_a_blow_up_in_the_first_steps_is_found(fault):
    detector, alarms = follow(noisy([2.3] * fault + [3e4] * 300))
    assert alarms and detector.collapse().onset <= fault


def test_a_slow_blow_up_is_found():
    assert follow(noisy(climb(2.3, 5e4, 5000)))[1]


def test_the_onset_of_a_climb_is_near_its_foot():
    detector, _ = follow(noisy(LEARNT + climb(0.1, 2.3, 60) + [2.3] * 300))
    assert 280 <= detector.collapse().onset <= 320


def test_an_alarm_is_withdrawn_and_the_next_has_its_own_onset():
    recovered = LEARNT + [2.3] * 300 + LEARNT
    detector, alarms = follow(noisy(recovered))
    assert alarms and detector.collapse(ended=True) is None
    assert 880 <= follow(noisy(recovered + [2.3] * 300))[0].collapse().onset <= 900


def test_losses_that_are_not_finite_are_passed_over():
    odd = [math.nan, math.inf, -math.inf] * 100
    assert follow(odd + LEARNT + odd)[0].collapse(ended=True) is None
    assert 580 <= follow(odd + LEARNT + [2.3] * 300 + odd)[0].collapse().onset <= 600


def test_its_memory_does_not_grow():
    short, long = (len(pickle.dumps(follow(noisy([1.0] * steps))[0])) for steps in (1000, 20_000))
    assert long <= short + 16
