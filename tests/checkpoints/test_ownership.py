"""Other runs' files, and run folders that have been used, copied or moved."""

import fcntl
import shutil

import pytest

LAST = """
    out = sys.argv[1] if sys.argv[1:] and sys.argv[1] != "--resume" else "out"
    os.makedirs(out, exist_ok=True)
    job = Job(os.environ.get("NAME", ""), seed=len(os.environ.get("NAME", "")))
    job.resume(handed if "TOLD" in os.environ else f"{out}/last.pt")
    for step in job.run(int(os.environ.get("STEPS", 60))):
        torch.save(job.state(), f"{out}/last.pt")
"""


@pytest.mark.parametrize("fault", ["kill@36", "nan@36"])
def test_a_neighbours_files_are_neither_handed_over_nor_moved(project, fault):
    script = """
        job = Job().resume(handed)
        for step in job.run(60):
            torch.save(job.state(), f"out/epoch_{step // 10}_seed0.pt")
            step == 30 and os.system("cp out/epoch_1_seed0.pt out/epoch_4_seed1.pt")
    """
    project.go(script, project.HANDED, faults=fault)
    assert (project.said("start"), project.step_in("epoch_4_seed1.pt")) == (["0", "30"], 10)


def test_a_file_that_someone_else_has_written_since_is_left_and_not_resumed_from(project):
    project.env["NAME"] = "other"
    project.bare(LAST, "theirs")
    del project.env["NAME"]
    script = LAST + "        step == 30 and once('copy') and os.system('cp theirs/last.pt out/last.pt')"
    result = project.go(script, faults="nan@35", check=1)
    assert "someone else has written" in result.err and project.classes() == ["nan_loss", "user_error"]
    assert (project.out / "last.pt").read_bytes() == (project.cwd / "theirs/last.pt").read_bytes()


def test_two_live_runs_that_write_one_file_both_say_so_at_once(project):
    command, runs = project.script(LAST), {}
    for name, fault in (("a", "a:wait@15 a:kill@15"), ("bb", "bb:wait@25")):
        project.env |= {"NAME": name, "FAULTS": fault, "TOLD": "1"}
        project.run_dir, project.log = project.cwd / name, project.cwd / f"{name}.log"
        runs[name] = project.start(project.HANDED, command=command)
        project.wait_for((project.cwd / f"waiting-{name}").exists)
    for name in runs:
        project.wait_for(
            lambda name=name: "write the same checkpoint" in (project.cwd / f"{name}.log").read_text()
        )
    (project.cwd / "go-a").touch()
    assert runs["a"].wait() == 0
    assert "start a20" not in (project.cwd / "a.log").read_text()
    (project.cwd / "go-bb").touch()
    assert runs["bb"].wait() == 0
    assert not list(project.cwd.glob("home/.local/state/launcher/claims/*/*"))


def test_an_element_of_a_sweep_does_not_resume_from_another(project):
    arguments = project.training("+env.STEPS=30,60", command=project.script(LAST))
    result = project("-m", *arguments, check=1)
    assert "Give each its own output folder" in result.err
    assert [project.run(folder).state for folder in sorted(project.run_dir.glob("[01]*"))] == [
        "succeeded",
        "failed",
    ]
    assert project.step_in("last.pt") == 30


def test_a_new_run_may_go_on_from_one_that_has_ended(project):
    project.go(LAST, faults="bug@35", check=1)
    project.run_dir = project.cwd / "second"
    assert "Warning" not in project.go(LAST).err
    assert project.said("start") == ["30"]


@pytest.mark.parametrize("fault", ["bug@45", "climb@26"])
@pytest.mark.parametrize("deleted", ["out", "out/last.pt"])
def test_what_the_user_deleted_stays_deleted(project, fault, deleted):
    project.go(LAST, "policy=observe", faults=fault, check=1)
    (shutil.rmtree if deleted == "out" else lambda path: path.unlink())(project.cwd / deleted)
    project.go(LAST, faults="nan@9")
    assert project.said("start") == ["0", "0"]


def test_another_experiment_inherits_neither_remedies_nor_a_checkpoint(project):
    project.env["TOLD"] = "1"
    project.go(LAST, project.HANDED, faults="nan@25 bug@45", check=1)
    result = project.go(LAST, project.HANDED, arguments=["other"])
    assert project.said("start") == ["0"] and "another experiment's" in result.err
    status = project.status()
    assert (status["remedies"], status["numerics_changed"]) == ([], False)


@pytest.mark.parametrize("ban", ["policy.forbid=[lr_scale]", "policy=exact"])
@pytest.mark.parametrize("asked", [[], ["apply=[lr_scale:0.9]"]])
def test_forbidding_a_remedy_lifts_it(project, ban, asked):
    project.go(LAST, *asked, faults="nan@25 bug@45", check=1)
    project("resume", project.run_dir, ban, check=0)
    last = project.run().last
    assert (last.began.remedies, last.began.staged, last.finished.applied) == ({}, {}, [])


@pytest.mark.parametrize("out", ["{run_dir}/out", "out"])
def test_a_copy_never_moves_the_originals_files(project, out):
    project.go(LAST, "policy=observe", faults="climb@26", arguments=[out], check=1)
    original = project.cwd / out.format(run_dir="run") / "last.pt"
    before = original.read_bytes()
    project.run_dir = shutil.copytree(project.run_dir, project.cwd / "copy", symlinks=True)
    assert "is a copy" in project("resume", project.run_dir, check=2).err
    project.go(LAST, arguments=["{run_dir}/out"])
    assert original.read_bytes() == before
    assert project.said("start") == ["0" if out == "out" else "20"]


@pytest.mark.parametrize("out", ["{run_dir}/out", "run/out", "out"])
@pytest.mark.parametrize("whole", [False, True], ids=["run", "project"])
def test_a_moved_run_is_rolled_back_and_resumed(project, out, whole):
    project.go(LAST, "policy=observe", faults="climb@26", arguments=[out], check=1)
    if whole:
        project.cwd = project.cwd.rename(project.cwd.with_name("moved project"))
        project.run_dir, project.env["HOME"] = project.cwd / "run", str(project.cwd / "home")
    else:
        project.run_dir = project.run_dir.rename(project.cwd / "moved")
    project.result = project("resume", project.run_dir, check=0)
    assert (project.said("start"), project.origins) == (["20"], [None, 20])


def test_a_dead_supervisors_lock_does_not_block_its_successor(project):
    """This test holds the lock, as a stand-in for an NFS server that has not heard of the death."""
    project.env["FAULTS"] = "wait@25"
    supervisor = project.start(command=project.script(LAST))
    project.wait_for((project.cwd / "waiting-").exists)
    assert "running already" in project.train(command=project.script(LAST), check=2).err
    supervisor.kill()
    supervisor.wait()
    with (project.run_dir / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        project("resume", project.run_dir, check=0)
    assert project.origins == [None, 20]


def test_heartbeats_stay_on_the_node_until_the_attempt_is_over(project):
    project.env["FAULTS"] = "wait@25"
    supervisor = project.start(command=project.script(LAST))
    project.wait_for((project.cwd / "waiting-").exists)
    beat = project.run_dir / "attempts/001/rank-0.beat"
    local = beat.resolve()
    assert not local.is_relative_to(project.run_dir)
    (project.cwd / "go-").touch()
    assert supervisor.wait() == 0
    assert beat.is_file() and not local.parent.exists()
