"""A death in the midst of a save or of a rollback, and damage from outside."""

import itertools
import os

import pytest

from launcher.checkpoints import journal
from launcher.checkpoints.catalog import Catalog
from launcher.cli.main import main

FLAT = "job.resume('out/last.pt')"
SAVES = {
    "one file": ("torch.save(job.state(), 'out/last.pt')", FLAT),
    "file object": ("torch.save(job.state(), open('out/last.pt', 'wb'))", FLAT),
    "rename": ("torch.save(job.state(), 'out/tmp.pt'); os.replace('out/tmp.pt', 'out/last.pt')", FLAT),
    "delete and link": (
        "torch.save(job.state(), f'out/{step}.pt'); Path('out/last.pt').unlink(missing_ok=True); "
        "os.symlink(f'{step}.pt', 'out/last.pt')",
        FLAT,
    ),
    "two files and a counter": (
        "json.dump(step, open('out/step.json', 'w')); torch.save(job.model.state_dict(), 'out/last.pt'); "
        "torch.save(job.optimizer.state_dict(), 'out/opt.pt')",
        "job.restore({'model': torch.load('out/last.pt'), 'optimizer': torch.load('out/opt.pt'), "
        "'step': json.load(open('out/step.json'))})",
    ),
    "folder": (
        "os.mkdir(f'out/{step}'); Path(f'out/{step}/config.json').write_text('{}'); "
        "torch.save(job.state(), f'out/{step}/state.pt'); Path(f'out/{step}/step').write_text(str(step))",
        "folder = max(Path('out').iterdir()); job.resume(folder / 'state.pt'); "
        "int((folder / 'step').read_text())",
    ),
}


@pytest.mark.parametrize("way", SAVES)
def test_a_kill_before_any_file_operation_of_a_save(make_project, way):
    """The probe's own file operations count too. Each such kill costs that save at most."""
    save, load = SAVES[way]
    starts = set()
    for point in itertools.count():
        project = make_project(f"point-{point}")
        project.go(f"""
            import itertools
            job, count = Job(), itertools.count()
            def hook(event, arguments):
                changes = ("os.mkdir", "os.rename", "os.link", "os.remove", "shutil.rmtree")
                is_change = event in changes or event == "open" and arguments[2] & os.O_CREAT
                if is_first and job.step == 30 and is_change:
                    next(count) == {point} and die()
            is_first = not os.listdir("out")
            sys.addaudithook(hook)
            if not is_first:
                {load}
            for step in job.run(40):
                {save}
        """)
        assert project.said("end") == ["40 after 40 updates"], point
        assert project.origins[-1] in (None, int(project.said("start")[-1])), point
        starts.update(project.said("start")[1:])
        if project.classes() == [None]:
            break
    assert starts == {"20", "30"}


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(state, f'out/{step}.pt')",
        "torch.save(state, open(f'out/{step}.pt', 'wb'))",
        "pickle.dump(state, open(f'out/{step}.pt', 'wb', buffering=0))",
    ],
)
def test_a_torn_file_goes_aside_though_the_run_is_not_restarted(project, save):
    script = f"""
        job = Job()
        for step in job.run(40):
            state = job.state(ballast=torch.ones(50_000), more=Fatal() if step == 30 else None)
            {save}
    """
    project.go(script, "policy=observe", check=1)
    assert (project.names(), project.shelf("aside")) == (["10.pt", "20.pt"], [30])


def test_a_torn_best_model_does_not_cost_the_whole_checkpoint_beside_it(project):
    script = """
        job = Job().resume("out/last.pt")
        for step in job.run(40):
            torch.save(job.state(), "out/last.pt")
            torch.save(job.state(more=step == 30 and Fatal()), open("out/best.pt", "wb"))
    """
    project.go(script)
    assert (project.origins, project.moved) == ([None, 30], ["best.pt"])


def test_a_save_that_merely_has_fewer_files_than_the_last_stays(project):
    script = """
        job = Job().resume("out/last.pt")
        for step in job.run(40):
            torch.save(job.state(), "out/last.pt")
            step == 30 and die()
            torch.save(job.state(), "out/best.pt")
            Path("out/scores.json").write_text(str(step))
    """
    project.go(script)
    assert (project.origins, project.moved) == ([None, 30], [])


@pytest.mark.parametrize("step", [10, 30])
@pytest.mark.parametrize("name", ["out/last-{rank}.pt", "out/{step}-{rank}.pt"])
def test_a_save_that_lacks_a_rank_is_never_trained_from(project, name, step):
    project.env["RANKS"] = "2"
    project.go(f"""
        job = Job(seed=rank).resume(max(glob.glob(f"out/*-{{rank}}.pt"), default=None))
        for step in job.run(40):
            is_due = step == {step} and once("kill")
            is_due and rank and die()
            torch.save(job.state(), f"{name}")
            is_due and die()
    """)
    last = project.run().last
    logs = [path.read_text() for path in project.run_dir.glob(f"attempts/{last.number:03d}/rank-*.out")]
    assert logs == [f"start {step - 10}\nend 40 after 40 updates\n"] * 2


LAST = """
    job = Job()
    try:
        job.resume("out/last.pt")
    except {}:
        print("starting over")
    for step in job.run(40):
        torch.save(job.state(), "out/last.pt")
"""


@pytest.mark.parametrize("damage", ["truncated", "emptied", "overwritten"])
def test_damage_from_outside_costs_one_generation(project, damage):
    script = LAST.format("()" if damage == "overwritten" else "Exception")
    project.go(script, faults="bug@35", check=1)
    path = project.out / "last.pt"
    path.write_bytes(
        {"truncated": path.read_bytes()[:-100], "emptied": b"", "overwritten": b"<html>"}[damage]
    )
    project.go(script)
    assert (project.said("start"), project.shelf("aside")) == (["20"], [30])


@pytest.mark.parametrize("name", ["rng_state.pth", "trainer_state.json", "sampler.pkl"])
def test_a_folder_goes_aside_whole_if_a_file_without_weights_is_damaged(project, name):
    source = """
        job = Job()
        for folder in sorted(glob.glob("out/checkpoint-*"))[-1:]:
            job.resume(f"{folder}/state.pt")
            torch.load(f"{folder}/rng_state.pth")
            json.load(open(f"{folder}/trainer_state.json"))
            pickle.load(open(f"{folder}/sampler.pkl", "rb"))
        for step in job.run(30):
            os.mkdir(folder := f"out/checkpoint-{step}")
            torch.save(job.state(), f"{folder}/state.pt")
            torch.save(torch.get_rng_state(), f"{folder}/rng_state.pth")
            Path(folder, "trainer_state.json").write_text(json.dumps(dict(global_step=step)))
            Path(folder, "sampler.pkl").write_bytes(pickle.dumps(list(range(step))))
    """
    project.go(source, "autosave.every=never", faults="bug@25", check=1)
    os.truncate(project.out / "checkpoint-20" / name, 9)
    project.go(source, "autosave.every=never")
    assert (project.origins[-1], project.moved) == (10, ["checkpoint-20"])


def test_damage_is_still_found_after_a_full_disk_has_lost_records(project):
    """Then a changed file passes for a later save, and a pickle does not show that it is cut short."""
    script = """
        job = Job()
        if os.path.exists("out/last.pkl"):
            job.restore(pickle.load(open("out/last.pkl", "rb")))
        for step in job.run(30):
            with open("out/last.pkl", "wb") as file:
                pickle.dump(job.state(), file)
    """
    project.go(script, "autosave.every=never", faults="bug@25", check=1)
    (project.run_dir / "kept" / "journal" / "001" / f"0{journal.STUCK}").touch()
    os.truncate(project.out / "last.pkl", 100)
    project.go(script, "autosave.every=never")
    assert (project.origins[-1], project.shelf("aside")) == (10, [20])


class Died(BaseException):
    pass


def test_damage_to_two_saves_in_a_row_costs_only_those(project):
    project.go(f"""
        job = Job()
        if os.path.exists("out/last.pt"):
            {FLAT}
        for step in job.run(60):
            torch.save(job.state(), "out/last.pt")
            if step in (30, 40) and once(f"damage-{{step}}"):
                os.system("truncate --size=100 out/last.pt")
                step == 40 and die()
    """)
    assert project.said("start")[1:] == ["20"]
    assert project.said("end") == ["60 after 60 updates"]


def test_a_rollback_that_dies_at_any_point_is_finished_by_the_next_supervisor(make_project, monkeypatch):
    script = """
        job = Job().resume(os.path.exists("out/latest") and open("out/latest").read())
        job.step and print("has", *sorted(os.listdir("out")), torch.load("out/last.pt")["step"])
        for step in job.run(60):
            torch.save(job.state(), f"out/{step}.pt")
            torch.save(job.state(), "out/last.pt")
            open("out/latest", "w").write(f"out/{step}.pt")
            Path(f"out/{step - 20}.pt").unlink(missing_ok=True)
    """
    for point in range(6):
        project, count, replace = make_project(f"point-{point}"), itertools.count(), os.replace
        project.go(script, "policy=observe", faults="climb@16", check=1)

        def mortal(source, target, point=point, count=count, replace=replace):
            if "/out/" in f"{source}{target}" and next(count) == point:
                raise Died
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(Died):
            patch.setattr(os, "replace", mortal)
            patch.setattr("signal.signal", lambda *_: None)
            patch.setenv("HOME", project.env["HOME"])
            main(["resume", str(project.run_dir)])
        with project.run_dir.joinpath("ledger.jsonl").open(
            "a"
        ) as ledger:  # this process is its supervisor still
            print('{"kind":"ended","state":"failed","reason":"","exit_code":1}', file=ledger)
        project.result = project("resume", project.run_dir, check=0)
        assert project.said("has") == ["10.pt last.pt latest 10"], point


def test_a_save_whose_record_a_full_disk_has_lost_is_not_taken_for_anothers(project):
    """The hook stands in for a full disk under run_dir."""
    script = """
        def refuse(event, arguments):
            if event == "open" and job.step >= 30 and not handed and str(arguments[0]).endswith(".jsonl"):
                raise OSError(28, "No space left on device")
        job = Job().resume(handed)
        sys.addaudithook(refuse)
        for step in job.run(50):
            torch.save(job.state(), "out/last.pt")
    """
    project.go(script, project.HANDED, faults="kill@35")
    assert (project.said("start"), project.moved) == (["0", "30"], [])


def test_the_first_save_on_a_disk_that_was_full_from_the_start_is_known_to_be_torn(project):
    """The hook stands in for a disk on which the only room is what the reserve gives up."""
    script = """
        def refuse(event, arguments):
            if event == "open" and is_full and str(arguments[0]).endswith(".jsonl"):
                if os.path.getsize("run/reserve") == reserved:
                    raise OSError(28, "No space left on device")
        reserved, is_full = os.path.getsize("run/reserve"), once("full")
        sys.addaudithook(refuse)
        job = Job()
        for folder in sorted(glob.glob("out/*"))[-1:]:
            job.restore(torch.load(f"{folder}/state.pt"))
        for step in job.run(20):
            os.mkdir(f"out/{step}")
            is_full and die()
            torch.save(job.state(), f"out/{step}/state.pt")
    """
    project.go(script, "autosave.every=never")
    assert (project.moved, project.said("end")) == (["10"], ["20 after 20 updates"])


def test_a_fast_forward_is_not_taken_for_a_save(project):
    project.go("for step in Job().run(30): pass", "autosave.every=7", faults="kill@25")
    assert project.origins == [None, 21]
    assert not Catalog(project.run_dir / "kept").generations


def test_a_torn_trainer_folder_goes_aside_with_another_ranks_random_state(project):
    """The other rank's write leaves no record, so a process of no rank stands in for it."""
    source = """
        import subprocess
        job = Job()
        for folder in sorted(glob.glob("out/checkpoint-*"))[-1:]:
            job.resume(f"{folder}/state.pt")
            json.load(open(f"{folder}/trainer_state.json"))
        torch.save(torch.get_rng_state(), "rng")
        for step in job.run(30):
            os.mkdir(folder := f"out/checkpoint-{step}")
            torch.save(job.state(), f"{folder}/state.pt")
            subprocess.run(["cp", "rng", f"{folder}/rng_state_1.pth"])
            step == 20 and once("kill") and die()
            json.dump(step, open(f"{folder}/trainer_state.json", "w"))
    """
    project.go(source, "autosave.every=never")
    assert (project.classes(), project.origins[-1], project.moved) == (
        ["killed", None],
        10,
        ["checkpoint-20"],
    )
