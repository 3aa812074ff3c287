"""The whole model is watched, and only while the script still trains it."""

import pytest

NORMED = """
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    optimizer, first = torch.optim.SGD(model.parameters(), 0.01), 0
    if os.path.exists("out/last.pt"):
        state = torch.load("out/last.pt")
        model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for step in range(first + 1, 61):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.randn(8, 4) * (1e6 if step == 28 else 1)).float().square().mean()
        optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
        if step % 10 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, "out/last.pt")
        step == 31 and os.environ["FAULTS"] and once("kill") and die()
    print("finite", bool(model.eval()(torch.ones(2, 4)).isfinite().all()))
"""


def test_an_overflow_in_running_statistics_is_rolled_back_and_its_batch_dropped(project):
    project.go(NORMED)
    assert (project.classes(), project.origins) == (["nan_loss", None], [None, 20])
    assert "model.1.running_" in project.run().attempts[0].diagnosis.summary
    assert (project.status()["remedies"], project.said("finite")) == (["drop_bad_updates"], ["True"])


def test_a_crash_does_not_launder_spoilt_statistics(project):
    project.go(NORMED, faults="kill")
    assert (project.classes(), project.origins[-1]) == (["killed", "nan_loss", None], 20)
    assert project.said("finite") == ["True"]


@pytest.mark.parametrize(
    ("make", "tensor", "name"),
    [
        ("copy.deepcopy(job.model)", "ema.bias.data", "ema.bias"),
        ("torch.optim.swa_utils.AveragedModel(job.model)", "ema.module.bias.data", "ema.module.bias"),
        ("copy.deepcopy(job.model.state_dict())", "ema['bias']", "ema.bias"),
        (
            "Box(shadow=[p.detach().clone() for p in job.model.parameters()])",
            "ema.shadow[1]",
            "ema.shadow[1]",
        ),
        ("job.model.register_buffer('centre', torch.zeros(3))", "job.model.centre", "job.model.centre"),
    ],
)
def test_state_beside_the_weights_that_turns_nan_is_rolled_back(project, make, tensor, name):
    script = f"""
        import copy
        from types import SimpleNamespace as Box

        def main():
            job = Job()
            ema = {make}
            job.resume("out/last.pt")
            for step in job.run(40, every=5):
                step % 10 or torch.save(job.state(), "out/last.pt")
                if step == 25 and once("ema"):
                    {tensor}[0] = float("nan")
        main()
    """
    project.go(script)
    assert (project.classes(), project.origins) == (["nan_loss", None], [None, 20])
    assert f"{name} is not finite" in project.run().attempts[0].diagnosis.summary


@pytest.mark.parametrize(
    ("change", "count"), [("* float('nan')", 1), (".mul(1e9).abs().half()", 1), ("- float('inf')", 0)]
)
def test_a_saved_copy_that_is_not_finite_is_a_doubt_unless_it_may_be_a_mask(project, change, count):
    script = f"""
        job = Job()
        list(job.run(20))
        torch.save(job.state(copy=job.model.weight.data {change}), "out/last.pt")
    """
    project.go(script)
    expected = [f"{project.out}/last.pt holds a copy of the model that is not finite."]
    assert project.status()["warnings"] == expected * count


@pytest.mark.parametrize(("grace", "classes"), [(2, ["nan_loss", None]), (20, [None])])
def test_a_script_can_be_given_time_to_mend_its_own_weights(project, grace, classes):
    script = """
        job = Job().resume("out/last.pt")
        for step in job.run(60):
            if job.model.weight.isfinite().all(): torch.save(job.state(), "out/last.pt")
            else: job.resume("out/last.pt")
    """
    project.go(script, f"policy.nan_grace={grace}", faults="nan@21")
    assert (project.classes(), project.status()["warnings"]) == (classes, [])


def test_master_weights_need_not_require_gradients(project):
    script = """
        master = torch.zeros(3)
        optimizer = torch.optim.SGD([master], 0.1)
        for step in range(30):
            master.grad = torch.full((3,), float("nan") if step == 20 else 1.0)
            optimizer.step()
    """
    project.go(script, "policy=observe", check=1)
    assert project.classes() == ["nan_loss"]


TRIALS = """
    for number, (rate, diverges) in enumerate({trials}):
        job = Job(str(number), seed=number)
        job.new_optimizer(rate)
        job.weight = float("nan") if diverges and ({always} or once("nan")) else 1.0
        list(job.run(30))
        {save} and torch.save(job.state(), f"out/{{number}}.pt")
"""


def trials(*each, save=False, always=True):
    return TRIALS.format(trials=list(each), save=save, always=always)


@pytest.mark.parametrize("place", range(3))
def test_a_trial_that_diverges_is_the_scripts_own_business(project, place):
    project.go(trials(*((0.001 * (number + 1), number == place) for number in range(3))))
    assert (project.classes(), project.status()["warnings"]) == ([None], [])


def test_a_first_trial_may_diverge_after_it_has_saved(project):
    script = """
        for number, rate in enumerate((0.002, 0.001)):
            job = Job(str(number))
            job.new_optimizer(rate)
            for step in job.run(40):
                job.model.weight.isfinite().all() and torch.save(job.state(), f"out/{number}.pt")
    """
    project.go(script, faults="0:nan@15")
    assert (project.classes(), project.status()["warnings"]) == ([None], [])


@pytest.mark.parametrize("goes_on", [True, False], ids=["a range test", "a warm-up"])
def test_a_rising_rate_is_a_trial_only_if_training_follows(project, goes_on):
    script = f"""
        import copy
        job = Job()
        first = copy.deepcopy(job.state())
        for step in job.run(40, every=1):
            job.optimizer.param_groups[0]["lr"] = step / 1000
        if {goes_on}:
            job.restore(first), job.new_optimizer(), list(job.run(20))
    """
    project.go(script, "policy=observe", faults="nan@20", check=int(not goes_on))
    assert (project.classes(), project.status()["warnings"]) == ([None if goes_on else "nan_loss"], [])


def test_a_head_and_then_all_layers_are_no_search(project):
    script = """
        job = Job()
        for last, parameters in ((20, [job.model.bias]), (40, job.model.parameters())):
            job.optimizer = torch.optim.SGD(parameters, 0.02 / last)
            list(job.run(last))
    """
    project.go(script, "policy=observe", faults="nan@30", check=1)
    assert project.classes() == ["nan_loss"]


def test_a_search_in_which_every_trial_diverges_has_failed(project):
    project.go(trials((0.001, True), (0.002, True)), "policy=observe", check=1)
    assert project.classes() == ["nan_loss"]


@pytest.mark.parametrize("place", range(2))
def test_a_fold_that_is_saved_diverged_is_trained_again(project, place):
    project.go(trials(*((0.001, number == place) for number in range(2)), save=True, always=False))
    assert (project.classes(), project.status()["warnings"]) == (["nan_loss", None], [])


def test_a_fold_that_diverges_and_saves_nothing_is_a_doubt(project):
    project.go(trials((0.001, True), (0.001, False)))
    assert project.status()["warnings"] == ["A model that the script trained was not finite at its step 30."]


def test_a_new_optimizer_for_each_epoch_is_no_search(project):
    script = """
        job = Job()
        for epoch in range(1, 4):
            job.new_optimizer(0.002 / epoch)
            list(job.run(10 * epoch))
        torch.save(job.state(), "out/last.pt")
    """
    project.go(script, "policy=observe", faults="nan@25", check=1)
    assert project.classes() == ["nan_loss"]


def test_a_model_that_is_put_aside_diverged_is_a_doubt(project):
    script = """
        first, second = Job("a"), Job("b", seed=1)
        list(first.run(20)), list(second.run(20))
        torch.save(first.state(), "out/a.pt")
    """
    project.go(script, faults="a:nan@20")
    assert project.status()["warnings"] == ["A model that the script trained was not finite at its step 20."]


def test_a_script_that_drops_every_update_has_not_finished(project):
    script = """
        job = Job()
        list(job.run(10))
        for _ in range(30):
            (job.model(torch.ones(4)).sum() * float("inf")).backward()
    """
    project.go(script, "policy=observe", check=1)
    assert "every update is skipped" in project.run().last.diagnosis.summary
