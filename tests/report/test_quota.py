import pytest

from launcher.run import quota
from launcher.run.plan import Limits, Plan
from launcher.run.quota import earlier_part, log_bytes, size_of


@pytest.fixture
def plan(tmp_path):
    plan = Plan("toy", str(tmp_path), str(tmp_path), ["x"], "python", limits=Limits(bytes=100_000))
    for number in (1, 2):
        plan.folder.attempt(number).path.mkdir(parents=True)
    return plan


def test_older_logs_go_first_and_keep_their_ends(plan):
    old, current = (plan.folder.attempt(number).rank(0, "err") for number in (1, 2))
    old.write_bytes(b"." * 6000 + b"the error")
    current.write_bytes(b"." * 7000)
    plan.folder.attempt(1).losses.write_bytes(bytes(50_000))
    (plan.folder.path / "results.out").write_bytes(bytes(50_000))
    quota.enforce(plan, 2)
    assert earlier_part(old).read_bytes().endswith(b"the error")
    assert 7000 < log_bytes(plan.folder) <= 10_000
    untouched = (current, plan.folder.attempt(1).losses, plan.folder.path / "results.out")
    assert [path.stat().st_size for path in untouched] == [7000, 50_000, 50_000]


def test_a_log_is_cut_under_its_writer(plan):
    log = plan.folder.attempt(2).rank(0, "out")
    with log.open("ab", buffering=0) as writer:
        for turn in range(3):
            writer.write(b"." * 20_000 + b"%d" % turn)
            quota.enforce(plan, 2)
            assert size_of(log) <= 10_000
        writer.write(b"after")
    assert (earlier_part(log).read_bytes() + log.read_bytes()).endswith(b".2after")


def test_a_full_disk_cuts_large_logs_only(plan):
    plan.folder.log.write_bytes(bytes(3 * quota.TAIL_BYTES))
    small = plan.folder.attempt(1).rank(0, "out")
    small.write_text("short")
    assert quota.free_space(plan, 2) == 2 * quota.TAIL_BYTES
    assert small.read_text() == "short"
