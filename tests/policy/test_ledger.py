import errno

import pytest

from launcher.diagnosis.result import Diagnosis
from launcher.policy.rules import Decision
from launcher.run.ledger import Ledger, read_run
from launcher.run.lock import locked
from launcher.run.records import Began, Decided, Ended, Finished, Noted, Opened
from launcher.shared import jsonlines
from launcher.shared.paths import RunFolder
from launcher.util.errors import UsageError


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(RunFolder(tmp_path))
    ledger.write(Opened("run", [], remedies={"lr_scale": 0.5}))
    ledger.write(Began(1, {"lr_scale": 0.5}))
    ledger.write(Finished(1, Diagnosis("nan_loss", "λ is nan")))
    ledger.write(Decided(Decision("rollback", "", {"lr_scale": 0.25})))
    return ledger


def test_a_ledger_cut_at_any_byte_can_be_read_and_continued(ledger):
    whole = ledger.folder.ledger.read_bytes()
    for size in range(len(whole)):
        ledger.folder.ledger.write_bytes(whole[:size])
        jsonlines.append(ledger.folder.ledger, b'{"kind":"noted","text":"after"}')
        *before, after = read_run(ledger.folder).records
        assert before == ledger.run.records[: whole[: size + 1].count(b"\n")]
        assert after.text == "after"


def test_the_same_apply_does_not_undo_a_deeper_cut_but_a_new_one_counts(ledger):
    ledger.write(Opened("run", [], remedies={"lr_scale": 0.5}))
    assert ledger.run.remedies == {"lr_scale": 0.25}
    ledger.write(Opened("run", [], remedies={"lr_scale": 0.1}))
    assert ledger.run.remedies == {"lr_scale": 0.1}


def test_a_newer_format_is_refused(ledger):
    ledger.write(Opened("run", [], format=99))
    with pytest.raises(UsageError, match="newer launcher"):
        read_run(ledger.folder)


def test_records_wait_in_memory_while_the_disk_is_full(ledger, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    ledger.reserve()
    with monkeypatch.context() as patch:
        patch.setattr(jsonlines, "append", full)
        ledger.write(Noted("the disk is full"))
    assert not ledger.folder.reserve.exists()
    ledger.write(Ended("failed", "", 1))
    assert read_run(ledger.folder) == ledger.run


def test_one_supervisor_at_a_time(ledger):
    with locked(ledger.folder), pytest.raises(UsageError, match="running already"), locked(ledger.folder):
        pass
