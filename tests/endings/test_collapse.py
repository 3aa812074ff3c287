"""A classifier whose rate peaks at step 300. At the full rate its units die, and its loss stays finite."""

import json

import pytest

SCRIPT = """
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    optimizer, first, faults = torch.optim.SGD(model.parameters(), 0.2), 0, os.environ["FAULTS"].split()
    if os.path.exists("out/last.pt"):
        state = torch.load("out/last.pt")
        model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    for step in range(first + 1, 901):
        x = torch.randn(64, 8)
        loss = torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
        optimizer.zero_grad()
        (loss * (float("nan") if f"nan@{step}" in faults and once("nan") else 1)).backward()
        if step == 310:  # a push that kills the units, unless the rate is cut
            before = model[0].bias.detach().clone()
            model[0].bias.grad.fill_(1.0)
        optimizer.step()
        if step == 310 and ((before - model[0].bias).mean() > 0.15 or "always" in faults):
            model[0].bias.data -= 100
        if step % 100 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, "out/last.pt")
        f"kill@{step}" in faults and once("kill") and die()
        if f"wait@{step}" in faults and loss > 1:
            wait_for("event.json")
    print("learnt", loss.item() < 0.6)
"""


def test_by_default_it_warns_and_notifies_while_the_run_goes_on(project):
    project.go(SCRIPT, "hook=[sh,-c,'cat >> event.json']", faults="wait@850")
    live, final = map(json.loads, (project.cwd / "event.json").read_text().splitlines())
    assert (live["event"], live["state"], final["event"]) == ("collapse", "running", "succeeded")
    for (warning,) in (live["warnings"], final["warnings"], project.status()["warnings"]):
        assert warning.startswith("The loss rose from")
    assert (project.classes(), project.moved, project.said("learnt")) == ([None], [], ["False"])


@pytest.mark.parametrize("faults", ["wait@850", ""], ids=["while it runs", "at any time"])
def test_the_policy_can_roll_back(project, faults):
    project.go(SCRIPT, "policy.collapse=rollback", faults=faults)
    assert project.classes() == ["collapse", None] and project.origins[1] in (200, 300)
    assert (project.said("learnt")[-1], project.status()["warnings"]) == ("True", [])
    assert project.status()["remedies"] == ["lr_scale:0.5"]


def test_with_no_remedy_left_the_run_finishes_with_a_doubt(project):
    result = project.go(SCRIPT, "policy.collapse=rollback", faults="always")
    assert "'apply=[lr_scale:0.1]'" in result.err  # half of the cut that is in force
    assert project.classes() == ["collapse", "collapse", None]
    assert len(project.status()["warnings"]) == 1


def test_a_run_that_has_diverged_before_is_rolled_back(project):
    project.go(SCRIPT, "policy.min_lr_scale=0.25", faults="nan@150 always")
    assert project.classes()[:2] == ["nan_loss", "collapse"]


def test_a_rollback_for_nan_goes_to_before_the_collapse(project):
    project.go(SCRIPT, faults="nan@750")
    assert project.classes() == ["nan_loss", None] and project.origins[1] in (200, 300)
    assert (project.said("learnt"), project.status()["warnings"]) == (["True"], [])


def test_the_last_checkpoint_before_it_outlasts_the_later_ones(project):
    longer = SCRIPT.replace("901", "3001")
    project.go(longer, "rollback.keep=5", "hook=[sh,-c,'cat >> event.json']", faults="wait@550")
    assert {200, 300} & set(project.shelf("spare"))


def test_a_restart_does_not_hide_it(project):
    project.go(SCRIPT, faults="kill@420")
    assert (project.classes(), len(project.status()["warnings"])) == (["killed", None], 1)


def test_resume_takes_a_finished_run_back(project):
    result = project.go(SCRIPT)
    assert "launch resume run --step" in result.err

    refused = project("resume", project.run_dir, "--step", 50, check=2)
    assert "The oldest is of step 100" in refused.err and project.status()["state"] == "succeeded"

    result = project("resume", project.run_dir, "--step", 290, "apply=[lr_scale:0.5]", check=0)
    assert (project.origins, project.moved) == ([None, 200], ["last.pt"]) and "learnt True" in result.out
    assert (project.status()["warnings"], project.status()["remedies"]) == ([], ["lr_scale:0.5"])
    assert project.shelf("aside") == [900]

    project("resume", project.run_dir, "--step", 0, check=0)
    assert project.run().last.finished.origin == 0
