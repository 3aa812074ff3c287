"""However long ago a divergence began, a kept generation lies not much further back."""

import pytest

from launcher.checkpoints.thinning import survivors


@pytest.mark.parametrize("saves", [50, 1000, 5000])
def test_the_gaps_grow_exponentially(saves):
    kept = []
    for step in range(1, saves + 1):
        kept.append(step)
        kept = [kept[index] for index in survivors(kept, [1] * len(kept), keep=8, cap=100)]
    assert (len(kept), kept[0], kept[-1]) == (8, 1, saves)
    ages = [saves + 1 - step for step in reversed(kept)]
    assert max(older / newer for newer, older in zip(ages, ages[1:], strict=False)) < 12, ages


def test_the_cap_takes_all_but_the_newest():
    assert survivors([1, 2, 3, 4], [10] * 4, keep=8, cap=25) == [0, 3]
    assert survivors([1, 2, 3, 4], [10] * 4, keep=8, cap=5) == [3]
    assert survivors([1, 2], [10] * 2, keep=0, cap=100) == []
