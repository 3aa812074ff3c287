"""Every restart is verified, and `{checkpoint}` is what the script can resume from."""

import pytest

NAIVE = """
    job = Job()
    if handed:
        job.model.load_state_dict(torch.load(handed))
    for step in job.run(40):
        torch.save(job.model.state_dict(), "out/model.pt")
"""


def test_a_script_that_cannot_resume_is_found_out_at_once(project):
    project.env["FAULTS"] = "kill@25 wait@26"
    supervisor = project.start(command=project.script(NAIVE))
    project.wait_for(lambda: "has not resumed" in project.log.read_text())
    assert "Attempt 2 starts from the beginning." in project.log.read_text()
    assert [attempt["from_step"] for attempt in project.status()["attempts"]] == [None, None]
    (project.cwd / "go-").touch()
    assert supervisor.wait() == 0
    assert project.shelf("pinned") == [20]


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_loading_only_the_weights_is_told_apart_from_resuming(make_project, momentum):
    script = NAIVE.replace("Job()", f"Job(momentum={momentum})")
    project = make_project("again")
    result = project.go(script, project.HANDED, faults="kill@25")
    assert (project.said("end"), project.origins) == (["40 after 60 updates"], [None, None])
    assert "loaded only the weights of step 20" in result.err and "nothing: no remedy" not in result.err

    project = make_project("on")
    script = script.replace("    for step", "        job.step = int(job.model.updates)\n    for step")
    result = project.go(script, project.HANDED, faults="kill@25")
    assert (project.said("end"), project.origins) == (["40 after 40 updates"], [None, 20])
    assert "Warning" not in result.err


def test_the_step_is_that_of_the_file_which_the_script_chose(project):
    script = """
        job = Job().resume("out/last.pt")
        for step in job.run(60, every=5):
            torch.save(job.state(), f"out/recovery-{step}.pt" if step % 20 else "out/last.pt")
    """
    result = project.go(script, faults="kill@38")
    assert (project.origins, project.moved) == ([None, 20], [])
    assert "from step 35" not in result.err and "Finished at step 60" in result.err


def test_a_resumed_script_may_save_before_its_first_update(project):
    script = """
        job = Job().resume("out/last.pt")
        torch.save(job.state(), "out/last.pt")
        for step in job.run(80):
            torch.save(job.state(), "out/last.pt")
    """
    result = project.go(script, faults="kill@25 kill@26 climb@46")
    assert project.origins == [None, 20, 20, 40]
    assert "Warning" not in result.err and "stage" not in result.err


def test_a_script_may_save_its_first_weights_before_it_resumes(project):
    script = """
        import time
        job = Job()
        torch.save(job.state(), "out/initial.pt")
        handed and time.sleep(1)
        for step in job.resume(handed).run(40):
            torch.save(job.state(), f"out/{step}.pt")
    """
    result = project.go(script, project.HANDED, faults="kill@25 kill@26")
    assert project.origins == [None, 20, 20] and "Warning" not in result.err


def test_a_save_by_a_signal_handler_in_the_midst_of_another_is_the_runs_own(project):
    script = """
        import signal
        class Interrupt:
            def __reduce__(self):
                os.kill(os.getpid(), signal.SIGUSR1)
                return int, ()
        job = Job().resume("out/last.pt")
        signal.signal(signal.SIGUSR1, lambda *_: die(torch.save(job.state(), "out/last.pt")))
        for step in job.run(40):
            torch.save(job.state(more=step == 30 and Interrupt()), "out/last.pt")
    """
    result = project.go(script)
    assert project.origins == [None, 30] and "Warning" not in result.err


def test_the_live_weights_are_handed_over_and_not_an_ema_or_an_export(project):
    script = """
        job = Job()
        if handed:
            print("handed", os.path.basename(handed))
            job.restore({"model": torch.load(handed), "optimizer": torch.load("out/opt.pt"), "step": 20})
        for step in job.run(40, every=5):
            if step % 10:
                torch.save(job.model.state_dict(), "out/export.pt")
                continue
            torch.save({name: value * 0.9 for name, value in job.model.state_dict().items()}, "out/ema.pt")
            torch.save(job.optimizer.state_dict(), "out/opt.pt")
            torch.save(job.model.state_dict(), "out/model.pt")
    """
    project.go(script, project.HANDED, faults="kill@28")
    assert project.said("handed") == ["model.pt"]


@pytest.mark.parametrize(
    "wrong", ["torch.load(handed)['nothing']", "job.model.load_state_dict(torch.load(handed)['model'])"]
)
def test_a_path_that_proves_wrong_costs_one_attempt_in_the_whole_run(project, wrong):
    script = f"""
        job = Job()
        if handed and handed.endswith("first.pt"):
            {wrong}
        elif handed:
            job.resume(handed)
        for step in job.run(60):
            torch.save(job.state(), "out/first.pt")
            torch.save(job.state(), "out/second.pt")
    """
    project.go(script, project.HANDED, faults="kill@25 kill@45")
    assert project.classes() == ["killed", "checkpoint_corrupt", "killed", None]
    assert (project.said("end"), project.moved) == (["60 after 60 updates"], [])


def test_a_bug_at_the_restart_is_not_blamed_on_the_checkpoint(project):
    script = "    handed and 1 / 0\n" + NAIVE + "        torch.save(job.state(), 'out/full.pt')"
    project.go(script, project.HANDED, faults="kill@25", check=1)
    assert (project.classes(), project.moved) == (["killed", "user_error"], [])


EPOCHS = """
    job, first = Job(), 0
    if handed:
        first = torch.load(handed)["epoch"] + 1
        job.resume(handed).step = first * 20
    for epoch in range(first, 4):
        for batch in {batches}:
            job.train()
            job.step % 4 or torch.save(job.state(epoch=epoch), f"out/recovery-{{job.step}}.pt")
        torch.save(job.state(epoch=epoch), "out/last.pt")
    print("updates", int(job.model.updates))
"""


@pytest.mark.parametrize("kill", [10, 46])
@pytest.mark.parametrize("batches", ["range(20)", "torch.utils.data.DataLoader(range(20))"])
def test_a_script_that_takes_a_mid_epoch_save_for_the_epochs_end_trains_all_its_steps(project, batches, kill):
    project.go(EPOCHS.format(batches=batches), project.HANDED, faults=f"kill@{kill}")
    assert (project.said("updates"), project.moved) == (["80"], [])
    assert project.origins[-1] == (40 if kill > 40 else None)


def test_diverged_weights_from_a_place_unknown_end_the_run_before_they_are_saved(project):
    script = """
        job = Job().resume("mirror.pt")
        for step in job.run(40):
            torch.save(job.state(), "out/last.pt")
            os.system("cp out/last.pt mirror.pt")
            print("saved", step)
    """
    result = project.go(script, faults="nan@20", check=1)
    assert project.said("saved") == ["10", "20"]
    assert "the weights that it has loaded are not finite" in result.err
    assert len(project.classes()) <= 3


def test_ranks_that_load_different_generations_fail_the_attempt(project):
    """A stand-in for a node to which NFS shows the old file."""
    project.env["RANKS"] = "2"
    script = """
        job = Job()
        if saved := sorted(glob.glob("out/*.pt")) if os.path.exists(f"struck-kill@25-{rank}") else []:
            job.resume(saved[0] if rank and once("stale") else saved[-1] if rank == 0 else "out/20.pt")
        for step in job.run(29):
            rank or torch.save(job.state(), f"out/{step}.pt")
    """
    project.go(script, faults="kill@25")
    assert project.classes() == ["killed", "checkpoint_corrupt", None]
    assert "Rank 0 resumed from step 20, but rank 1 from step 10" in project.result.err
    assert project.moved == []


def test_a_job_whose_saves_we_cannot_see_goes_on_for_as_long_as_it_gets_further(project):
    script = """
        job = Job(momentum=0)
        job.step = int(os.popen("cat remote 2>/dev/null").read() or 0)
        for step in job.run(50, every=5):
            os.system(f"echo {step} > remote")
    """
    project.go(script, "policy.failures=2", faults=" ".join(f"kill@{step}" for step in range(7, 50, 5)))
    assert project.classes() == ["killed"] * 9 + [None]
    assert "did not see being saved" in project.result.err


@pytest.mark.parametrize("end", ["sys.exit(3)", "os.abort()", "raise OSError(5, 'Input/output error')"])
@pytest.mark.parametrize(
    "loads", ["job.model.load_state_dict(state['model'])", "job.restore(state); job.step = 0"]
)
def test_the_same_failure_after_the_same_work_is_repeated_once(project, end, loads):
    script = f"""
        job = Job()
        if os.path.exists("out/last.pt"):
            state = torch.load("out/last.pt")
            {loads}
        for step in job.run(30):
            torch.save(job.state(), "out/last.pt")
        {end}
    """
    project.go(script, "limits.attempts=9", check=1)
    assert len(project.classes()) == 2


@pytest.mark.parametrize(("prints", "further"), [("$$", None), ("same", False)])
def test_a_job_without_steps_is_known_to_be_stuck_only_by_its_output(project, prints, further):
    project.train("limits.attempts=2", command=["sh", "-c", f"echo {prints}; kill -9 $$"], check=1)
    assert project.run().last.finished.further is further


def test_a_variable_may_name_the_checkpoint(project):
    script = """
        import os
        job = Job().resume(os.environ["RESUME_FROM"])
        for step in job.run(40):
            torch.save(job.state(), f"out/{step}.pt")
    """
    result = project.go(script, "+env.RESUME_FROM='{checkpoint}'", faults="kill@25")
    assert (project.said("end"), project.origins) == (["40 after 40 updates"], [None, 20])
    assert "Warning" not in result.err
