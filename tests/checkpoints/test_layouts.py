"""Checkpoints of many files: folders, shards, pointers and links."""

import os

import pytest

SHARDS = """
    pointer = f"out/last_checkpoint.rank_{{rank}}"
    if os.path.exists(pointer):
        resume(os.path.join("out", open(pointer).read()))
    while step() < {until}:
        train(10)
        name = f"model_{{step() - 1:07d}}.rank_{{rank}}.pth"
        {before_save}
        torch.save(state(poisoned={poisoned}), f"out/{{name}}")
        with open(pointer, "w") as file:
            {before_pointer}
            file.write(name)
"""
RECIPE = {"patterns": ["model_*.rank_*.pth"], "pointers": ["last_checkpoint.rank_*"]}


def shards(until, before_save="", before_pointer="pass", poisoned=False):
    return SHARDS.format(**locals())


def pointers(run):
    return [path.read_text() for path in sorted(run.out.glob("last_checkpoint*"))]


@pytest.mark.parametrize("recipe", [RECIPE, {}], ids=["recipe", "observed"])
@pytest.mark.parametrize(
    "fault",
    [{"before_save": "(rank, step()) == (1, 30) and die()"}, {"poisoned": "(rank, step()) == (1, 30)"}],
    ids=["missing", "unhealthy"],
)
def test_shards_count_only_when_every_ranks_part_does(make_run, recipe, fault):
    run = make_run(world=2, **recipe)
    assert run.attempt(shards(30, **fault), codes="any").newest.step == 20
    run.restore()
    assert pointers(run) == ["model_0000019.rank_0.pth", "model_0000019.rank_1.pth"]
    assert not list(run.out.glob("model_0000029*"))
    review = run.attempt(shards(40))
    assert (review.resumed, review.newest.step) == (True, 40)


def test_a_first_save_that_lacks_a_rank_is_put_aside_with_its_pointer(make_run):
    run = make_run(world=2)
    run.attempt(shards(10, before_save="rank and die()"), codes=[0, -9])
    assert run.restore() is None
    assert run.names() == []
    assert run.shelf("aside") == [10, 10]


@pytest.mark.parametrize("step", [10, 20])
def test_a_pointer_that_a_death_left_empty_or_missing_is_mended(make_run, step):
    run = make_run(world=2, **RECIPE)
    run.attempt(shards(step, before_pointer=f"(rank, step()) == (1, {step}) and die()"), codes=[0, -9])
    if step == 10:
        (run.out / "last_checkpoint.rank_1").unlink()
    assert run.restore() == step
    assert pointers(run) == [f"model_{step - 1:07d}.rank_{rank}.pth" for rank in (0, 1)]


def test_overwritten_shards_go_back_together(make_run):
    run = make_run(world=2)
    script = """
        for _ in range(3):
            train(10)
            (rank, step()) == (1, 30) and die()
            torch.save(state(), f"out/last-{rank}.pt")
    """
    run.attempt(script, codes=[0, -9])
    assert run.restore() == run.step_in("last-0.pt") == run.step_in("last-1.pt") == 20


def test_ranks_that_all_write_one_file_make_one_checkpoint(make_run):
    run = make_run(world=2)
    assert run.attempt("train(10); torch.save(state(), 'out/last.pt')").newest.step == 10
    assert (run.restore(), run.moved) == (10, [])


def test_weights_and_optimizer_in_two_files_go_back_together(run):
    script = """
        for _ in range(3):
            train(10)
            torch.save(model.state_dict(), "out/model.pt")
            torch.save(optimizer.state_dict(), "out/optimizer.pt")
            step() == 30 and die()
            torch.save(torch.get_rng_state(), "out/rng.pt")
    """
    run.attempt(script, codes=[-9])
    assert run.restore() == run.step_in("model.pt") == 20
    assert run.chosen.path == str(run.out / "model.pt")


def test_a_link_is_kept_and_aimed_at_the_chosen_checkpoint(run):
    (run.out / "latest_data").symlink_to(run.cwd)
    run.attempt("""
        for phase in range(3):
            train(10)
            torch.save(state(poisoned=phase == 2), f"out/model_phase{phase}.torch")
            phase and os.remove("out/checkpoint.torch")
            os.symlink(os.path.abspath(f"out/model_phase{phase}.torch"), "out/checkpoint.torch")
    """)
    assert run.restore(before=30) == 20
    assert os.readlink(run.out / "checkpoint.torch") == str(run.out / "model_phase1.torch")
    assert os.readlink(run.out / "latest_data") == str(run.cwd)
    (kept,) = (run.kept / "aside").glob("step-000030.*.checkpoint.torch")
    assert os.readlink(kept) == str(run.out / "model_phase2.torch")


# The files of transformers' Trainer, in its order. Its real runs are in tests/frameworks.
FOLDERS = """
    import shutil
    from pathlib import Path
    for _ in range({saves}):
        train(10)
        folder = Path(f"out/checkpoint-{{step()}}")
        writes = [
            lambda: folder.mkdir(),
            lambda: (folder / "config.json").write_text("{{}}"),
            lambda: torch.save(state(poisoned=step() > {healthy})["model"], folder / "pytorch_model.bin"),
            lambda: torch.save({{"lr": 1}}, folder / "training_args.bin"),
            lambda: torch.save(optimizer.state_dict(), folder / "optimizer.pt"),
            lambda: torch.save(torch.get_rng_state(), folder / "rng_state.pth"),
            lambda: (folder / "trainer_state.json").write_text("{{"),
            lambda: (folder / "trainer_state.json").write_text(str(step())),
        ]
        for index, write in enumerate(writes):
            (step(), index) == {death} and die()
            write()
        shutil.rmtree(f"out/checkpoint-{{step() - 20}}", ignore_errors=True)
"""


def test_a_pruned_folder_comes_back_with_all_its_files(run):
    run.attempt(FOLDERS.format(saves=5, healthy=20, death=None))
    assert run.restore(before=50) == 20
    assert run.chosen.path == str(run.out / "checkpoint-20")
    assert run.names() == ["checkpoint-20"]
    assert (run.out / "checkpoint-20" / "trainer_state.json").read_text() == "20"
    (aside,) = (run.kept / "aside").glob("step-000050.*.checkpoint-50")
    assert run.names("checkpoint-20") == sorted(os.listdir(aside))


@pytest.mark.parametrize("saves", [1, 2])
def test_a_folder_that_was_cut_short_anywhere_is_put_aside(make_run, saves):
    for index in range(1, 8):
        run = make_run(f"job{index}")
        run.attempt(FOLDERS.format(saves=saves, healthy=99, death=(saves * 10, index)), codes=[-9])
        run.restore()
        assert run.names() == ["checkpoint-10"][: saves - 1], index


def test_a_folder_that_is_renamed_into_place(run):
    script = """
        from safetensors.torch import save_file
        for _ in range(3):
            train(10)
            os.mkdir("out/tmp")
            save_file(model.state_dict(), "out/tmp/model.safetensors")
            torch.save(optimizer.state_dict(), "out/tmp/optim.pt")
            open("out/tmp/meta.json", "w").write("{}")
            os.rename("out/tmp", f"out/step_{step()}")
    """
    assert run.attempt(script).newest.path == str(run.out / "step_30")
    assert run.restore(before=20) == 20
    assert run.names() == ["step_10", "step_20"]


def test_each_attempt_may_have_a_folder_of_its_own(run):
    script = """
        folder = f"out/RUN_2025010{len(os.listdir('out'))}"
        os.mkdir(folder)
        open(f"{folder}/log.txt", "w").close()
        chosen and resume(chosen)
        for _ in range(2):
            train(10)
            torch.save(state(), f"{folder}/ckpt_latest.pth")
    """
    run.attempt(script)
    assert run.attempt(script).newest.path == str(run.out / "RUN_20250101" / "ckpt_latest.pth")
    assert run.restore(before=10) == run.step_in("RUN_20250100/ckpt_latest.pth") == 10
    assert run.names("RUN_20250101") == ["log.txt"]


def test_a_recipes_files_that_the_probe_did_not_see_are_judged_from_disk(make_run):
    run = make_run(patterns=["iter_*.pt"])
    review = run.attempt("""
        for _ in range(3):
            train(10)
            torch.serialization.save.__wrapped__(state(poisoned=step() == 30), f"out/iter_{step()}.pt")
    """)
    assert review.newest.step == 20
    assert run.attempt("resume(chosen); train()").resumed
    assert run.names() == ["iter_10.pt", "iter_20.pt"]


@pytest.mark.parametrize("text", ["", '{"meta":{"lr":1}}'], ids=["marker", "json"])
def test_a_plain_file_in_a_recipes_folder_is_not_taken_for_a_torn_checkpoint(make_run, text):
    run = make_run(patterns=["iter_*"])
    run.attempt(f"""
        for _ in range(3):
            train(10)
            os.mkdir(f"out/iter_{{step()}}")
            torch.save(state(), f"out/iter_{{step()}}/state.pt")
            open(f"out/iter_{{step()}}/DONE", "w").write({text!r})
    """)
    assert (run.restore(), run.moved) == (30, [])
    assert run.restore(before=20) == 20
    assert (run.names(), run.names("iter_20")) == (["iter_10", "iter_20"], ["DONE", "state.pt"])


def test_the_settings_in_a_recipes_folder_are_no_checkpoint_and_survive_a_rollback(make_run):
    run = make_run(patterns=["last"])
    review = run.attempt("""
        os.mkdir("out/last")
        open("out/last/config.json", "w").write("{}")
        for _ in range(3):
            train(10)
            torch.save(model.state_dict(), "out/last/weights.pt")
        train(5)
    """)
    assert review.newest.step == 30
    assert run.restore(before=20) == run.step_in("last/weights.pt") == 20
    assert run.names("last") == ["config.json", "weights.pt"]


def test_a_recipes_folders_in_a_format_that_cannot_be_judged_go_back_whole(make_run):
    run = make_run(patterns=["iter_*"])
    run.attempt("""
        for _ in range(3):
            train(10)
            os.mkdir(f"out/iter_{step()}")
            for name, text in {"__0_0.distcp": "weights", "__1_0.distcp": "", "meta.json": "{}"}.items():
                open(f"out/iter_{step()}/{name}", "w").write(text)
    """)
    assert run.restore(before=20) == 20
    assert (run.names(), len(run.names("iter_20"))) == (["iter_10", "iter_20"], 3)
