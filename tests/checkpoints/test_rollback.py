"""Choosing a generation, putting it back, and losing nothing of the user's on the way."""

import json
import os

import pytest

LAST = """
    if os.path.exists("out/last.pt"):
        resume("out/last.pt")
    for _ in range({}):
        train(10)
        torch.save(state(poisoned=step() > {}), "out/last.pt")
"""


def last(saves, healthy_until=1000):
    return LAST.format(saves, healthy_until)


def test_many_poisoned_saves_do_not_push_out_the_healthy_ones(make_run):
    run = make_run(keep=2)
    assert run.attempt(last(12, healthy_until=20)).newest.step == 20
    assert run.restore(before=120) == run.step_in("last.pt") == 20
    assert run.shelf("aside") == [120]
    (note,) = (run.kept / "aside").glob("*.json")
    assert json.loads(note.read_text())["path"] == str(run.out / "last.pt")


def test_steps_count_on_from_the_checkpoint_that_was_loaded(run):
    run.attempt(last(4))
    review = run.attempt(last(1), before=25)
    assert (review.resumed, review.newest.step, review.warnings) == (True, 30, [])
    assert run.restore() == 30, "the abandoned step 40 does not come back"


def test_choosing(run):
    run.attempt(last(4))
    choose = run.keeper.choose
    assert [choose().step, choose(30).step, choose(39, depth=2).step] == [40, 30, 20]
    assert choose(5).step == choose(10, depth=2).step == 10, "step 0 is only for a run with no healthy one"


def test_with_no_healthy_checkpoint_the_run_starts_from_nothing(run):
    run.attempt(last(2, healthy_until=0))
    assert run.restore(before=20) is None
    assert (run.names(), run.shelf("aside")) == ([], [20])


def test_only_what_this_run_wrote_is_moved(run):
    run.outside("train(); torch.save(state(poisoned=True), 'out/ckpt_900.pt')")
    run.attempt("""
        for _ in range(3):
            train(10)
            torch.save(state(), f"out/ckpt_{step()}.pt")
            open("out/metrics.json", "w").write("{}")
        train(5)
    """)
    run.outside("train(); torch.save(state(poisoned=True), 'out/ckpt_901.pt')")
    assert run.restore(before=10) == 10
    assert run.chosen.path == str(run.out / "ckpt_10.pt")
    assert run.names() == ["ckpt_10.pt", "ckpt_900.pt", "ckpt_901.pt", "metrics.json"]
    assert run.shelf("aside") == [20, 30]


def test_the_starting_checkpoint_is_pinned_beyond_every_cap(make_run):
    run = make_run(keep=0, cap=0)
    run.outside("train(500); torch.save(state(), 'out/last.pt')")
    original = (run.out / "last.pt").read_bytes()
    for _ in range(2):
        run.attempt(last(3, healthy_until=0))
        run.keeper.free_space()
        assert run.restore(before=30) == 0
        assert (run.out / "last.pt").read_bytes() == original
    (pinned,) = (run.kept / "pinned").iterdir()
    assert pinned.read_bytes() == original
    assert not pinned.samefile(run.out / "last.pt")


def test_pretrained_weights_are_not_offered_as_a_checkpoint(run):
    run.outside("torch.save(state(), 'pretrained.pt')")
    assert run.attempt("resume('pretrained.pt')" + "\nif 1:" + last(1, healthy_until=0)).newest is None
    run.attempt("resume('pretrained.pt')" + "\nif 1:" + last(1), before=10)
    review = run.attempt("resume(chosen); torch.load('pretrained.pt'); train(); torch.save(state(), chosen)")
    assert (review.resumed, review.newest.step) == (True, 11)


def test_a_restart_that_does_not_resume_is_noticed_and_overwrites_nothing_for_good(make_run):
    run = make_run(keep=1)
    run.attempt(last(5))
    review = run.attempt("for _ in range(3): train(); torch.save(state(), 'out/last.pt')")
    assert review.resumed is False
    assert "resume_args" in review.warnings[0]
    assert run.shelf("pinned") == [50]


def test_an_attempt_that_dies_before_loading_is_not_blamed(run):
    run.attempt(last(1))
    assert run.attempt("die()", codes=[-9]).resumed is None


@pytest.mark.parametrize("damage", ["truncated", "emptied", "flipped", "deleted"])
def test_damage_from_outside_costs_one_generation(run, damage):
    run.attempt(last(3))
    path = run.out / "last.pt"
    data, later = path.read_bytes(), path.stat().st_mtime + 5
    if damage == "deleted":
        path.unlink()
    else:
        flipped = data.replace(b"optimizer", b"optimizes")
        path.write_bytes({"truncated": data[:-100], "emptied": b"", "flipped": flipped}[damage])
        os.utime(path, (later, later))
    assert run.restore() == run.step_in("last.pt") == 20
    assert run.shelf("aside") == ([] if damage == "deleted" else [30])


def test_a_touched_checkpoint_is_still_the_same_one(run):
    run.attempt(last(2) + "    train(5)")
    later = (run.out / "last.pt").stat().st_mtime + 5
    os.utime(run.out / "last.pt", (later, later))
    assert (run.restore(), run.moved) == (20, [])


def test_a_file_that_cannot_be_judged_gets_its_chance_and_is_condemned_once(run):
    run.attempt(last(3) + "    train(5)")
    (run.out / "last.pt").write_bytes(b"a format of the user's own")
    run.attempt(last(1), codes=[1])
    assert run.chosen.step == 35
    unreadable = run.chosen
    for _ in range(2):  # the supervisor died, and the next one does it again
        assert run.keeper.condemn("out/last.pt", unreadable)
        assert run.restore() == run.step_in("last.pt") == 20
    assert not run.keeper.condemn("pretrained.pt", run.chosen)


def test_the_best_model_is_rolled_back_but_never_resumed_from(run):
    run.attempt("""
        for _ in range(8):
            train(5)
            if step() % 10 == 0:
                torch.save(state(), "out/last.pt")
            if step() in (5, 25, 35):
                torch.save(state(), "out/best.pt")
        train()
        torch.save(model.state_dict(), "out/export.pt")
    """)
    assert run.restore() == 40
    assert run.restore(before=37) == 30
    assert (run.step_in("last.pt"), run.step_in("best.pt")) == (30, 25)


def test_a_numbered_twin_stands_in_for_a_last_pt_that_is_gone(make_run):
    run = make_run(keep=1)
    run.attempt("""
        for _ in range(5):
            train(10)
            torch.save(state(), f"out/epoch_{step()}.pt")
            if step() < 50:
                torch.save(state(), "out/last.pt")
    """)
    assert run.restore() == run.step_in("last.pt") == 50
    assert run.restore(before=10) == run.step_in("last.pt") == 10
    assert run.names() == ["epoch_10.pt", "last.pt"]


def test_a_pruned_checkpoint_comes_back(run):
    run.attempt("""
        for _ in range(5):
            train(10)
            torch.save(state(poisoned=step() > 30), f"out/ckpt_{step()}.pt")
            if step() > 20:
                os.remove(f"out/ckpt_{step() - 20}.pt")
    """)
    assert run.restore(before=50) == 30
    assert (run.names(), run.shelf("aside")) == (["ckpt_30.pt"], [40, 50])


def test_a_save_that_was_not_yet_renamed_is_a_draft_but_a_temperature_is_not(make_run):
    script = """
        for _ in range(2):
            train(10)
            torch.save(state(), "out/temp_0.07.pt.tmp")
            step() == 20 and die()
            os.replace("out/temp_0.07.pt.tmp", "out/temp_0.07.pt")
    """
    run = make_run("draft")
    run.attempt(script, codes=[-9])
    assert (run.restore(), run.names()) == (10, ["temp_0.07.pt"])
    run = make_run("temperature")
    assert run.attempt(last(2).replace("last", "temp_0.07")).newest.step == 20


def test_a_smaller_save_at_a_clean_end_counts_and_an_export_stays(run):
    run.attempt("""
        for _ in range(3):
            train(10)
            torch.save(state(), "out/last.pt")
            torch.save(model.state_dict(), "out/ema.pt")
        train()
        torch.save(state(), "out/last.pt")
        train()
        torch.save(model.state_dict(), "out/export.pt")
    """)
    assert (run.restore(), run.moved) == (31, [])
    run.attempt("resume(chosen); train(); torch.save(state(), chosen)")
    assert run.restore() == 32


def test_another_runs_checkpoint_and_link_are_only_a_starting_point(run):
    run.outside("os.mkdir('old'); torch.save(state(), 'old/last.pt'); os.symlink('last.pt', 'old/latest.pt')")
    run.attempt("resume('old/latest.pt'); train(); torch.save(state(), 'out/last.pt')")
    assert run.restore(before=0) == 1
    assert os.readlink(run.cwd / "old" / "latest.pt") == "last.pt"
