"""A save is atomic where it can be, and otherwise just what it would be without the launcher."""

import os
import stat

import pytest

from launcher.checkpoints.space import spare_bytes

EVERY_TEN = """
    for _ in range({}):
        train(10)
        torch.save(state(), "out/last.pt")
"""


def test_a_kill_during_a_save_leaves_the_one_before_and_no_litter(run):
    script = EVERY_TEN.format(2) + "    train(10); torch.save([state(), Fatal()], 'out/last.pt')"
    assert run.attempt(script, codes=[-9]).newest.step == 20
    assert run.names() == ["last.pt"]
    assert run.step_in("last.pt") == 20


def test_the_file_has_the_bytes_and_the_mode_of_a_plain_save(run):
    script = (
        "os.umask(0o027); torch.manual_seed(0); torch.save(torch.nn.Linear(2, 2).state_dict(), 'out/a.pt')"
    )
    path = run.out / "a.pt"
    run.outside(script)
    plain = path.read_bytes(), path.stat().st_mode
    path.unlink()
    run.attempt(script)
    assert (path.read_bytes(), path.stat().st_mode) == plain


def test_a_save_through_a_symlink_keeps_the_link_and_the_mode(run):
    real = run.cwd / "scratch" / "real.pt"
    real.parent.mkdir()
    real.touch()
    real.chmod(0o604)
    (run.out / "last.pt").symlink_to(real)
    run.attempt(EVERY_TEN.format(3))
    assert run.restore(before=20) == 20
    assert os.readlink(run.out / "last.pt") == str(real)
    assert stat.S_IMODE(real.stat().st_mode) == 0o604
    assert run.step_in("last.pt") == 20


def test_special_files_and_bad_paths_behave_as_without_the_probe(run):
    review = run.attempt("""
        import threading
        train()
        torch.save(state(), os.devnull)
        os.mkfifo("out/pipe")
        received = []
        reader = threading.Thread(target=lambda: received.append(open("out/pipe", "rb").read()))
        reader.start()
        with open("out/pipe", "wb") as pipe:
            torch.save(obj=state(), f=pipe)
        reader.join()
        assert received[0].startswith(b"PK")
        try:
            torch.save(state(), "missing/last.pt")
        except (RuntimeError, OSError) as error:
            assert "missing" in str(error) and ".launcher" not in str(error)
        else:
            raise AssertionError
    """)
    assert review.newest is None
    assert (run.out / "pipe").is_fifo()


def test_a_mount_without_rename_gets_a_plain_save(run):
    stand_in = """
    real = os.replace
    def replace(old, new):
        if "/out/" in str(new):
            raise OSError(38, "Function not implemented")
        real(old, new)
    os.replace = replace
    """
    assert run.attempt(stand_in + EVERY_TEN.format(3)).newest.step == 30
    assert run.restore(before=25) == 20
    assert run.step_in("last.pt") == 20


WRITERS = {
    "file object": "torch.save(state(), open('out/last.pt', 'wb'))",
    "rewound file": "torch.save(state(), open('out/last.pt', 'r+b' if step() > 10 else 'wb'))",
    "rename": "torch.save(state(), 'out/last.pt.tmp'); os.replace('out/last.pt.tmp', 'out/last.pt')",
    "temporary file": "f = tempfile.NamedTemporaryFile(dir='out', delete=False); torch.save(state(), f); "
    "f.close(); os.rename(f.name, 'out/last.pt')",
    "buffer": "b = io.BytesIO(); torch.save(state(), b); Path('out/last.pt').write_bytes(b.getvalue())",
    "buffer and move": "b = io.BytesIO(); torch.save(state(), b); Path('x').write_bytes(b.getvalue()); "
    "shutil.move('x', 'out/last.pt')",
    "remove first": "Path('out/last.pt').unlink(missing_ok=True); torch.save(state(), Path('out/last.pt'))",
    "copy": "name = f'out/epoch_{step()}.pt'; torch.save(state(), name); shutil.copy(name, 'out/last.pt')",
    "rotation": "step() > 10 and os.replace('out/last.pt', 'out/old.pt'); torch.save(state(), 'out/last.pt')",
}


@pytest.mark.parametrize("writer", WRITERS)
def test_older_generations_survive_every_way_of_writing(run, writer):
    review = run.attempt(f"""
        import io, shutil, tempfile
        from pathlib import Path
        for _ in range(4):
            train(10)
            {WRITERS[writer]}
    """)
    assert review.newest.step == 40
    assert run.restore() == 40
    assert run.moved == []
    for step in (30, 10):
        assert run.restore(before=step + 5) == step
        assert run.step_in("last.pt") == step


def test_a_kill_while_writing_to_a_file_object_costs_only_that_save(run):
    script = EVERY_TEN.format(2) + "    train(10); torch.save([state(), Fatal()], open('out/last.pt', 'wb'))"
    run.attempt(script, codes=[-9])
    assert run.restore() == 20
    assert run.step_in("last.pt") == 20
    assert run.shelf("aside") == [30]


def test_a_file_with_a_link_of_the_users_is_copied_and_stays_linked(run):
    run.attempt(f"""{EVERY_TEN.format(1)}
    os.link("out/last.pt", "mine.pt")
    train(10)
    torch.save(state(), open("out/last.pt", "wb"))
    """)
    assert (run.cwd / "mine.pt").samefile(run.out / "last.pt")
    assert run.restore(before=10) == run.step_in("last.pt") == 10


def test_generations_are_bounded_and_reach_far_back(make_run):
    run = make_run(keep=5)
    run.attempt("for _ in range(60): train(); torch.save(state(), 'out/last.pt')")
    spare = run.shelf("spare")
    assert len(spare) == 5
    assert (spare[0], spare[-1]) == (1, 59)
    assert len(os.listdir(run.kept / "records")) == 6


def test_the_byte_cap_holds_and_spare_copies_give_way_on_a_full_disk(make_run):
    run = make_run(cap=7000)
    run.attempt(EVERY_TEN.format(8))
    size = spare_bytes(run.plan.folder)
    assert 0 < size <= 7000
    assert run.keeper.free_space() == size
    assert run.shelf("spare") == []
    assert run.restore() == 80


def test_freeing_space_spares_the_only_healthy_copy(run):
    run.attempt(EVERY_TEN.format(3) + "    train(); torch.save(state(poisoned=True), 'out/last.pt')")
    run.keeper.free_space()
    assert run.shelf("spare") == [30]


def test_a_save_that_finds_the_disk_full_takes_the_room_of_spare_copies(run):
    review = run.attempt(f"""{EVERY_TEN.format(5)}
    class FullUntilFreed:
        def __reduce__(self):
            if os.listdir("run/kept/spare"):
                raise OSError(28, "No space left on device")
            return int, ()
    train(10)
    torch.save(dict(state(), more=FullUntilFreed()), "out/last.pt")
    """)
    assert review.newest.step == 60


def test_not_every_save_is_a_checkpoint(run):
    run.attempt("""
        for _ in range(3):
            train(10)
            torch.save(state(), "out/last.pt")
            features = {"features": torch.full((3,), float("nan")), "weight": torch.ones(3)}
            torch.save(features, "out/features.pt")
            torch.save(torch.ones(2), f"out/cache_{step()}.pt")
    """)
    assert run.restore(before=10) == 10
    assert run.moved == [str(run.out / "last.pt")]
    assert len(run.names()) == 5


def test_generations_are_told_apart_where_the_probe_sees_no_optimizer(run):
    run.attempt("""
        for count in (1, 2, 3):
            model.weight.data += 1
            torch.save(state(poisoned=count == 3), "out/last.pt")
    """)
    run.restore(before=0)
    assert run.step_in("last.pt") == 2
