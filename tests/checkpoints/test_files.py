"""Moves to another file system, as when `run_dir` and the checkpoints are on different disks."""

import errno
import os

import pytest

from launcher.checkpoints.files import move as move_file


@pytest.fixture
def move(tmp_path, monkeypatch):
    """Moves `out/NAME` to `kept/NAME`, and no rename gets from the one folder to the other."""
    out, kept, rename = tmp_path / "out", tmp_path / "kept", os.replace

    def within_one_disk(source, target):
        if str(source).startswith(str(out)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    out.mkdir()
    kept.mkdir()
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, within_one_disk)
    return lambda name: move_file(str(out / name), str(kept / name))


@pytest.mark.parametrize("target", ["other", "gone"])
def test_a_link_stays_a_link(move, tmp_path, target):
    (tmp_path / "other").mkdir()
    (tmp_path / "out/last").symlink_to(tmp_path / target)
    move("last")
    assert (os.readlink(tmp_path / "kept/last"), os.listdir(tmp_path / "out")) == (str(tmp_path / target), [])


@pytest.mark.parametrize("name", ["last.pt", "step_1/last.pt"])
def test_the_copy_is_on_disk_before_the_original_goes(move, tmp_path, monkeypatch, name):
    original, synced = tmp_path / "out" / name, []
    original.parent.mkdir(exist_ok=True)
    original.write_text("weights")
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, original.exists())))
    move(name.partition("/")[0])
    copy = tmp_path / "kept" / name
    assert (copy.stat().st_ino, True) in synced
    assert (copy.read_text(), os.listdir(tmp_path / "out")) == ("weights", [])
