"""Steps, a rollback and a remedy belong to the stage that failed."""

import pytest

FOLDS = """
    for name in "abc":
        os.makedirs(f"out/{{name}}", exist_ok=True)
        if {skips} and os.path.exists(f"out/{{name}}/DONE"):
            continue
        job = Job(name, seed={seed}, momentum=0).resume({resumes} and f"out/{{name}}/last.pt")
        for step in job.run(40):
            before = job.model.bias.clone()
            torch.save(job.state(), f"out/{{name}}/last.pt")
        job.train()
        print("rate", name, round((job.model.bias - before).norm().item() * 5**0.5 / 0.002, 1))
        open(f"out/{{name}}/DONE", "w").close()
"""


@pytest.mark.parametrize("seed", ["0", "ord(name)", "None"])
@pytest.mark.parametrize(("skips", "resumes"), [(True, True), (True, False), (False, False)])
def test_only_the_failed_fold_is_rolled_back_and_cut(project, seed, skips, resumes):
    result = project.go(FOLDS.format(**locals()), faults="b:nan@20")
    assert project.moved == ["b/last.pt"]
    assert project.said("rate") == ["a 1.0", *["a 1.0"] * (not skips), "b 0.5", "c 1.0"]
    assert "×0.5 in stage 2 only" in result.err
    assert 20 <= project.run().attempts[0].finished.step < 25


def test_each_fold_has_a_ladder_of_its_own(project):
    project.go(FOLDS.format(seed="None", skips=False, resumes=False), faults="a:nan@15 c:nan@15")
    assert project.said("rate")[-3:] == ["a 0.5", "b 1.0", "c 0.5"]


@pytest.mark.parametrize("path", ["pre", "tuned"])
def test_fine_tuning_the_same_model_never_goes_back_into_its_pretraining(project, path):
    script = f"""
        job = Job()
        if os.path.exists("out/pre.pt"):
            print("pretrained", torch.load("out/pre.pt")["step"])
            job.model.load_state_dict(torch.load("out/pre.pt")["model"])
            job.step = 40
        for step in job.run(40):
            torch.save(job.state(), "out/pre.pt")
        job.new_optimizer(lr=0.001)
        for step in job.run(90):
            torch.save(job.state(), "out/{path}.pt")
    """
    project.go(script, faults="nan@49")
    assert project.said("pretrained") == ["40"]
    assert project.said("end")[-1] == "90 after 90 updates"
    assert project.run().last.finished.applied == ["lr_scale"]


def test_a_finished_process_keeps_its_files(project):
    script = """
        name = sys.argv[1]
        job = Job(name)
        name == "b" and job.model.load_state_dict(torch.load("out/a-40.pt")["model"])
        for step in job.run(40):
            torch.save(job.state(), f"out/{name}-{step}.pt")
    """
    python = " ".join(map(str, project.script(script)))
    project.env["FAULTS"] = "b:climb@2"
    project.train(command=["sh", "-ec", f"[ -e out/a-40.pt ] || {python} a; {python} b"], check=0)
    assert project.moved == ["b-10.pt", "b-20.pt", "b-30.pt"]


def test_two_optimizers_and_a_probe_on_features_are_one_stage(project):
    script = """
        job, rival = Job().resume(handed), Job("rival", seed=1)
        for step in job.run(80, every=1):
            if step > 12:
                rival.model.bias.grad = torch.ones(2)
                rival.optimizer.step()
            if step % 10 == 0:
                helper = Job("helper", seed=2)
                helper.model = torch.nn.Sequential(torch.nn.Linear(4, 3))
                helper.model.updates = 0
                helper.new_optimizer()
                for _ in range(3):
                    step == 30 and helper.step and once("kill") and die()
                    helper.train()
                torch.save(job.state(), "out/last.pt")
    """
    assert "Finished at step 80," in project.go(script, project.HANDED, faults="climb@46").err
    assert project.said("start") == ["0", "20", "40"]
    assert project.said("end") == ["80 after 80 updates"]


TRIALS = """
    for name in "abc":
        job = Job(name, seed=ord(name)).resume(handed)
        for step in job.run(30):
            torch.save(job.state(), f"out/{name}.pt")
            step == 30 and name == "a" and "late" in os.environ["FAULTS"] and once("kill") and die()
        print("result", name, job.model.bias.tolist())
"""


@pytest.mark.parametrize("fault", ["a:kill@15", "b:kill@5", "b:kill@15", "late"])
def test_one_trials_checkpoint_never_becomes_anothers(project, make_project, fault):
    result = project.go(TRIALS, project.HANDED, faults=fault)
    bare = make_project("bare").bare(TRIALS).stdout
    assert [f"result {each}" in bare for each in project.said("result")[-3:]] == [True] * 3
    assert fault == "b:kill@5" or "launch -m" in result.err


def test_a_hydra_multirun_with_resume_args_is_refused_before_it_starts(project):
    result = project.go("    # hydra", project.HANDED, arguments=["-m", "lr=1,2"], check=2)
    assert "launch -m" in result.err and not project.run_dir.exists()


def test_a_shell_loop_over_seeds_does_not_give_one_checkpoint_to_all(project):
    script = TRIALS.replace('in "abc"', "in sys.argv[1]")
    python = " ".join(map(str, project.script(script)))
    project.env["FAULTS"] = "a:kill@15"
    command = ["sh", "-ec", f'for name in a b; do {python} $name "$@"; done', "sh"]
    project.result = project.train(project.HANDED, command=command, check=0)
    first, second = (each[2:] for each in project.said("result")[-2:])
    assert first != second


def test_an_evaluation_may_load_the_handed_file_again(project):
    script = """
        job = Job().resume(handed)
        for step in job.run(30):
            torch.save(job.state(), "out/last.pt")
        print("evaluated", Job().resume("out/last.pt").step)
    """
    result = project.go(script, project.HANDED, faults="kill@15")
    assert (project.classes(), project.said("evaluated")) == (["killed", None], ["30"])
    assert "Finished at step 30" in result.err


def test_a_nan_in_a_stages_last_step_is_that_stages(project):
    project.go(FOLDS.replace("job.train()", "").format(seed=0, skips=True, resumes=True), faults="a:nan@40")
    assert (project.moved, project.origins) == (["a/DONE", "a/last.pt"], [None, 30])


def test_folds_that_reset_one_model_are_stages_of_their_own(project):
    script = """
        job = Job()
        for name in "abc":
            job.name, job.step = name, 0
            job.model.reset_parameters()
            job.new_optimizer(momentum=0)
            for step in job.run(20):
                torch.save(job.state(), f"out/{name}.pt")
            before = job.model.bias.clone()
            job.train()
            print("rate", name, round((job.model.bias - before).norm().item() * 5**0.5 / 0.002, 1))
    """
    result = project.go(script, faults="b:nan@15")
    assert project.said("rate")[-3:] == ["a 1.0", "b 0.5", "c 1.0"]
    assert "Finished at step 21 of stage 3" in result.err


def test_an_optimizer_that_is_made_anew_each_epoch_keeps_its_remedy(project):
    script = """
        job = Job().resume(handed)
        while job.step < 50:
            job.new_optimizer(momentum=0)
            before = job.model.bias.clone()
            for step in job.run(job.step + 10):
                torch.save(job.state(), "out/last.pt")
        print("rate", round((job.model.bias - before).norm().item() * 5**0.5 / 0.02, 1))
    """
    result = project.go(script, project.HANDED, faults="nan@25")
    assert (project.origins, project.said("rate")) == ([None, 20], ["0.5"])
    assert "Finished at step 50," in result.err
