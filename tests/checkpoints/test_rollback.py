"""Which generation a rollback goes to, and that nothing of the user's is lost on the way."""

import json
import os
import tempfile

import pytest

LAST = """
    job = Job().resume("out/last.pt")
    for step in job.run({}, every={}):
        torch.save(job.state(), "out/last.pt")
"""


def last(steps=100, every=10):
    return LAST.format(steps, every)


def test_what_a_rollback_replaces_is_kept_with_its_path(project):
    project.go(last(), faults="climb@46")
    assert (project.origins, project.shelf("aside")) == ([None, 40], [70])
    (note,) = project.run_dir.glob("kept/aside/*.json")
    assert json.loads(note.read_text())["path"] == str(project.out / "last.pt")
    assert project.step_in(note.with_suffix("")) == 70


def test_a_second_divergence_goes_further_back_and_abandoned_steps_never_return(project):
    project.go(last(), faults="nan@45 nan@46 nan@47 nan@48 nan@49 nan@50", check=None)
    assert project.origins[:3] == [None, 40, 30]


def test_many_diverged_saves_do_not_push_out_the_healthy_ones(project):
    script = last(60, 1) + "        step == 20 and once('x') and [torch.save(job.state(), 'out/last.pt')"
    script += " for _ in range(12) if job.model.bias.data.fill_(float('nan')) is not None]"
    project.go(script, "rollback.keep=2")
    assert project.origins[1] in (1, 19)
    assert project.said("end") == ["60 after 60 updates"]


def test_with_no_healthy_checkpoint_the_run_starts_from_nothing(project):
    project.go(last(30), faults="nan@9")
    assert (project.said("start"), project.moved) == (["0", "0"], ["last.pt"])


def test_the_checkpoint_that_the_run_started_from_is_pinned_beyond_every_cap(project):
    project.bare(last(500))
    original = (project.out / "last.pt").read_bytes()
    project.go(last(530), "rollback.keep=0", "limits.bytes=1k", faults="nan@509")
    assert project.said("start") == ["500", "500"]
    assert {path.read_bytes() for path in project.run_dir.glob("kept/pinned/*")} == {original}


def test_the_best_model_goes_back_too(project):
    script = """
        job = Job().resume("out/last.pt")
        job.step and print("best", torch.load("out/best.pt")["step"])
        for step in job.run(100, every=5):
            step % 10 or torch.save(job.state(), "out/last.pt")
            if step in (5, 25, 55):
                torch.save({"step": step, "model": job.model.state_dict()}, "out/best.pt")
    """
    project.go(script, faults="climb@48")
    assert (project.origins, project.said("best")) == ([None, 40], ["25"])


def test_no_file_is_ever_filled_with_anothers_content(project):
    """Of last.pt only the oldest and the newest spare are left, though every numbered file is."""
    script = last(200).replace(
        "        torch", "        torch.save(job.state(), f'out/{step}.pt')\n        torch"
    )
    project.go(script, "rollback.keep=2", faults="climb@106")
    assert project.origins == [None, 10]


FOLDERS = """
    job = Job()
    for folder in sorted(Path("out").glob("checkpoint-*"))[-1:]:
        print("has", *sorted(os.listdir(folder)))
        job.resume(folder / "state.pt")
    for step in job.run(90):
        folder = Path(f"out/checkpoint-{step}")
        folder.mkdir()
        (folder / "config.json").write_text("{}")
        torch.save(job.state(), folder / "state.pt")
        os.system(f"echo native > {folder}/tokenizer.json")
        shutil.rmtree(f"out/checkpoint-{step - 20}", ignore_errors=True)
"""


def test_a_pruned_folder_comes_back_and_a_later_one_goes_with_all_their_files(project):
    project.go(FOLDERS, faults="climb@46")
    assert project.origins == [None, 40]
    assert project.said("has") == ["config.json state.pt tokenizer.json"]
    assert project.moved == ["checkpoint-60", "checkpoint-70"]


def test_each_attempt_may_have_a_folder_of_its_own(project):
    script = """
        folder = f"out/start-{len(os.listdir('out'))}"
        os.mkdir(folder)
        open(f"{folder}/log.txt", "w").close()
        job = Job().resume(handed)
        for step in job.run(100):
            torch.save(job.state(), f"{folder}/last.pt")
    """
    project.go(script, project.HANDED, faults="kill@25 climb@26")
    assert project.said("start") == ["0", "20", "20"]
    assert project.names("start-1") == ["log.txt"]


def test_spare_copies_are_few_reach_far_back_and_keep_under_the_cap(make_project):
    project = make_project("count")
    project.go(last(60, 1), "rollback.keep=5")
    spare = project.shelf("spare")
    assert (len(spare), spare[0], spare[-1]) == (5, 1, 59)
    project = make_project("bytes")
    project.go(last(60, 1), "limits.bytes=9k")
    assert 0 < sum(path.stat().st_size for path in project.run_dir.glob("kept/spare/*")) <= 8100


def test_a_rollback_that_would_lose_too_much_moves_nothing(project):
    result = project.go(last(), "rollback.max_lost=20", faults="climb@46", check=1)
    assert "would lose 39 steps" in result.err
    assert (project.step_in("last.pt"), project.shelf("aside")) == (70, [])


def test_the_run_folder_may_be_on_another_file_system(project, tmp_path):
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        project.run_dir.symlink_to(other)
        project.go(FOLDERS, faults="climb@46")
        assert (project.origins, project.shelf("aside")) == ([None, 40], [60, 70])


def test_skipped_batches_are_counted_from_the_stages_start(project):
    script = last(40) + "        print('moved', step, job.model.bias.tolist())"
    project.go(script, "apply=[skip_batches:21-30]", faults="kill@21")
    biases = [each.partition(" ")[2] for each in project.said("moved")]
    assert [first == second for first, second in zip(biases, biases[1:], strict=False)] == [
        False,
        True,
        False,
    ]
