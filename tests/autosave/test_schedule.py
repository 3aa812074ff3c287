"""When the supervisor asks for autosaves, and the values of `autosave.every`."""

import pytest

from launcher.cli.main import main
from launcher.run.plan import Autosave
from launcher.supervisor.autosave_schedule import AutosaveSchedule
from launcher.supervisor.node.interface import AutosaveState, RankState


def ranks(step, cost=0.01, **answer):
    return [
        RankState(rank, step, step, training=True, autosave=AutosaveState(cost, **answer)) for rank in (0, 1)
    ]


def request_times(cost, seconds, every="auto"):
    """A run of one step a second, whose ranks answer at once."""
    schedule, times = AutosaveSchedule(Autosave(every), nodes=1, trained=0.0), []
    for now in range(seconds):
        if schedule.observe(now, ranks(now, cost, request=len(times))):
            times.append(now)
    return times


def test_a_crash_loses_at_most_five_minutes_or_a_tenth():
    times = request_times(cost=0.01, seconds=20_000)
    assert times[0] <= 3
    assert all(
        end - start <= max(2, min(300, end / 10)) for start, end in zip(times, times[1:], strict=False)
    )


def test_slow_autosaves_take_a_hundredth_of_the_time_unless_the_user_says_otherwise():
    assert len(request_times(cost=20, seconds=20_001)) == 10
    assert len(request_times(cost=20, seconds=20_001, every="100s")) == 200


def test_a_request_that_came_too_late_is_made_again_further_ahead():
    schedule = AutosaveSchedule(Autosave("1h"), nodes=2, trained=0.0)
    for now in range(3):
        schedule.observe(now, ranks(100 * now))
    first = schedule.ask_for_last(2, ranks(200))
    second = schedule.observe(6, ranks(600, request=first.number, is_late=True))
    assert second.is_last and second.step - 600 > first.step - 200 > 100


def test_the_last_autosave_waits_a_moment_for_a_node_whose_report_is_out_of_date():
    schedule, partly = (
        AutosaveSchedule(Autosave("1h"), nodes=2, trained=0.0),
        [ranks(9)[0], ranks(1, None)[1]],
    )
    assert not schedule.ask_for_last(0, ranks(9, None)) and not schedule.is_waiting
    assert not schedule.ask_for_last(1, partly) and schedule.is_waiting
    assert not schedule.observe(5, partly) and not schedule.is_waiting
    schedule.ask_for_last(6, partly)
    assert schedule.observe(7, ranks(20)).is_last


@pytest.mark.parametrize("value", ["0", "0s", "-5", "2.5", "often"])
def test_a_bad_interval_is_refused(value, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([f"autosave.every={value}", "dry_run=true", "--", "true"]) == 2
    assert "autosave.every takes auto, never" in capfd.readouterr().err
