"""One bad batch costs its own update and nothing else. Any other NaN goes on to the later rungs."""

import pytest

from launcher.diagnosis.result import Diagnosis
from launcher.policy.verdict import Evidence
from launcher.shared.events import NanClue, NonFinite
from launcher.supervisor.data_faults import is_bad_batch

SCRIPT = """
job = Job().resume("out/last.pt")
model, optimizer = job.model, job.optimizer
for job.step in range(job.step + 1, 61):
    x = torch.ones(4)
    loss = (model(x) - 30).square().sum()
    {fault}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if job.due("kill"):
        die()
    if job.step % 10 == 0:
        torch.save(job.state(), "out/last.pt")
"""
BAD_LOSS = "loss = loss * (torch.nan if job.step in (25, 44) else 1)"
BAD_GRADIENT = "loss = loss + ((model.bias * 0).sqrt().sum() if job.step == 25 else 0)"
OWN_CHECK = "; assert loss.isfinite(), 'the loss is nan'"


def test_the_dropped_steps_are_told_everywhere_and_only_once(project):
    result = project.go(SCRIPT.format(fault=BAD_LOSS), faults="kill@47")
    assert project.classes() == ["nan_loss", "killed", None]
    status, changed = project.status(), "no update at steps 25, 44: the gradients were not finite"
    assert status["dropped_updates"] == [{"stage": 1, "step": 25}, {"stage": 1, "step": 44}]
    assert (status["changed"], status["numerics_changed"], status["warnings"]) == ([changed], True, [])
    assert (
        f"Changed:    {changed}." in result.err and changed in (project.run_dir / "report.html").read_text()
    )


def test_a_bad_batch_that_never_returns_changes_nothing(project):
    result = project.go(
        SCRIPT.format(fault="loss = loss * (torch.nan if job.due('nan') else 1)"), faults="nan@25"
    )
    status = project.status()
    assert (status["remedies"], status["changed"]) == (["drop_bad_updates"], [])
    assert (status["numerics_changed"], status["warnings"]) == (False, [])
    assert "Changed:    nothing" in result.err and "Next time" not in result.err


@pytest.mark.parametrize(
    ("fault", "is_bad"),
    [
        (BAD_GRADIENT, True),
        (BAD_GRADIENT + OWN_CHECK, True),
        (BAD_LOSS + OWN_CHECK, False),  # it would end at the same place
        ("model.bias.data *= torch.nan if job.step == 25 else 1", False),
        ("optimizer.param_groups[0]['lr'] = 1e30 if job.step >= 25 else 0.002", False),
        ("loss = loss * (torch.nan if job.step == 25 else 1) + (1e9 if job.step == 24 else 0)", False),
    ],
    ids=["gradient", "gradient, then its own check", "its own check", "weights", "explosion", "climb"],
)
def test_the_fact_needs_evidence(project, fault, is_bad):
    project.go(SCRIPT.format(fault=fault), "policy=observe", check=1)
    diagnosis = project.run().last.diagnosis
    assert (diagnosis.cls, "bad_batch" in diagnosis.facts) == ("nan_loss", is_bad)


@pytest.mark.parametrize(("rise", "is_bad"), [(0.0, True), (0.02, False)], ids=["level", "climbing"])
def test_a_loss_may_lie_above_its_best_by_design(rise, is_bad):
    losses = [(step, 0.1 if step < 20 else 2 + rise * step + 0.1 * (step % 3)) for step in range(200)]
    events = [NanClue(1, "loss"), NonFinite(203, "the weights are not finite")]
    assert is_bad_batch(Diagnosis("nan_loss"), Evidence(), events, losses, is_sudden=False) == is_bad


def test_a_fast_forward_past_a_dropped_update_lands_exactly(project):
    source = SCRIPT.format(fault=BAD_LOSS).replace("job.step % 10 == 0", "False")
    project.go(source, "apply=[drop_bad_updates]", "autosave.every=8", faults="kill@36")
    status = project.status()
    assert status["attempts"][1]["autosave"] == {"step": 32, "exact": True, "difference": None}
    assert [each["step"] for each in status["dropped_updates"]] == [25, 44]


def test_an_outlier_that_overflows_fp16_is_dropped_and_not_let_into_the_statistics(project):
    project.go("""
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
        optimizer, scaler = torch.optim.Adam(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 16.0)
        for step in range(1, 81):
            x = torch.randn(32, 4) * (1e6 if step == 30 else 1)
            with torch.autocast("cpu", torch.float16):
                loss = (model(x).float() - 3).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print("variance", model[1].running_var.max().item())
    """)
    assert (project.classes(), project.status()["remedies"]) == (["nan_loss", None], ["drop_bad_updates"])
    assert float(project.said("variance")[0]) < 2
