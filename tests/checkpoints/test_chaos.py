"""A death before each single file operation of a save or a restore, and a disk that takes no records."""

import itertools
import os
import shutil

import pytest

SAVES = {
    "one file": "torch.save(state(), 'out/last.pt')",
    "file object": "torch.save(state(), open('out/last.pt', 'wb'))",
    "rename": "torch.save(state(), 'out/tmp.pt'); os.replace('out/tmp.pt', 'out/last.pt')",
}


@pytest.mark.parametrize("save", SAVES)
def test_a_kill_at_any_point_of_a_save(make_run, save):
    outcomes = set()
    for point in itertools.count():
        run = make_run(f"job{point}", keep=1)
        script = f"""
            import itertools, sys
            for _ in range(2):
                train(10); {SAVES[save]}
            train(10)
            count = itertools.count()
            changes = ("os.mkdir", "os.rename", "os.link", "os.remove", "os.chmod", "shutil.rmtree")
            def hook(event, arguments):
                if event in changes or event == "open" and arguments[2] & os.O_CREAT:
                    next(count) == {point} and die()
            sys.addaudithook(hook)
            {SAVES[save]}
        """
        run.attempt(script, codes="any")
        on_disk = run.step_in("last.pt") if (run.out / "last.pt").stat().st_size else 20
        assert on_disk <= run.restore() == run.step_in("last.pt"), point
        assert run.names() == ["last.pt"]
        assert (run.out / "last.pt").stat().st_nlink == 1
        outcomes.add(run.chosen.step)
        if run.codes == [0]:
            break
    assert outcomes == {20, 30}


class Died(BaseException):
    pass


def test_a_restore_that_dies_at_any_point_can_be_repeated(make_run, monkeypatch):
    for point in itertools.count():
        run = make_run(f"job{point}")
        run.attempt("""
            for _ in range(3):
                train(10)
                torch.save(state(), f"out/ckpt_{step()}.pt")
                torch.save(state(), "out/last.pt")
                open("out/latest", "w").write(f"ckpt_{step()}.pt\\n")
                step() > 20 and os.remove(f"out/ckpt_{step() - 20}.pt")
        """)
        count = itertools.count()

        def mortal(original, point=point, count=count):
            def call(*arguments, **options):
                if next(count) >= point:
                    raise Died
                return original(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                finished = run.restore(before=15)
            except Died:
                finished = False
        assert run.restore(before=15) == run.step_in("last.pt") == 10, point
        assert run.names() == ["ckpt_10.pt", "last.pt", "latest"]
        assert (run.out / "latest").read_text() == "ckpt_10.pt\n"
        assert {20, 30} <= set(run.shelf("aside"))
        if finished:
            break
    assert point > 5


# A stand-in for a full disk under run_dir: what the probe would create there is refused.
FULL = """
    import sys
    def refuse(event, arguments):
        if event == "open" and step() >= 30 and any(part in str(arguments[0]) for part in {refused}):
            if arguments[2] & os.O_CREAT:
                raise OSError(28, "No space left on device")
    sys.addaudithook(refuse)
    for _ in range(4):
        train(10)
        torch.save(state(poisoned=step() > {healthy}), {path})
    train(3)
"""


@pytest.mark.parametrize("path", ["'out/last.pt'", "f'out/ckpt_{step()}.pt'"])
@pytest.mark.parametrize("refused", [["records"], ["records", ".events"]], ids=["records", "events too"])
def test_a_whole_checkpoint_is_never_passed_over_for_want_of_a_record(run, path, refused):
    review = run.attempt(FULL.format(path=path, refused=refused, healthy=99))
    assert review.newest.step == 40
    assert (run.restore(), run.moved) == (40, [])


def test_an_unrecorded_checkpoint_is_judged_before_it_is_trusted(run):
    run.attempt(FULL.format(path="f'out/ckpt_{step()}.pt'", refused=["records", ".events"], healthy=30))
    assert run.restore() == 30
    assert run.shelf("aside") == [40]


def test_the_store_may_be_on_another_file_system(make_run, tmp_path):
    other = f"/dev/shm/launcher-test-{os.urandom(4).hex()}"
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    run = make_run()
    os.mkdir(other)
    try:
        (run.cwd / "run").symlink_to(other)
        run.attempt("for _ in range(3): train(10); torch.save(state(), 'out/last.pt')")
        assert run.restore(before=20) == run.step_in("last.pt") == 20
        assert (run.shelf("aside"), run.shelf("spare")) == ([30], [10])
    finally:
        shutil.rmtree(other)
