"""What the probe makes of an out-of-memory error. The exception is a stand-in for the allocator's."""

import pytest

SCRIPT = """
class Block(nn.Linear):
    def forward(self, x):
        raise RuntimeError("CUDA out of memory.")
model = {model}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
train(optimizer)
{decorator}
def {function}():
    {before}
    with {context}:
        model(torch.ones(2))
{function}()
"""
PLAIN = {
    "model": "nn.Sequential(Block(2, 2), Block(2, 2))",
    "decorator": "",
    "function": "main",
    "before": "",
    "context": "torch.enable_grad()",
}


@pytest.mark.parametrize(
    ("parts", "fact"),
    [
        ({"before": "model.eval()", "context": "torch.no_grad()"}, "in_evaluation"),
        ({"before": "model.eval()", "decorator": "@torch.inference_mode()"}, "in_evaluation"),
        ({"before": "model.eval()", "function": "validate"}, "in_evaluation"),
        ({"before": "model.eval()"}, "in_training"),
        ({"context": "torch.no_grad()"}, "in_training"),
        ({"function": "test"}, "in_training"),
    ],
)
def test_two_signs_make_an_evaluation(probed, parts, fact):
    assert probed(SCRIPT.format(**{**PLAIN, **parts}), code=1).names("fact") == {fact}


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({}, None),
        ({"model": "nn.Sequential(Block(2, 2), nn.ReLU())"}, "no repeated blocks"),
        ({"before": "for each in model: each.gradient_checkpointing = True"}, "checkpointed already"),
    ],
)
def test_remedies_that_cannot_help_are_ruled_out_at_once(probed, parts, reason):
    attempt = probed(SCRIPT.format(**{**PLAIN, **parts}), code=1)
    reasons = {event["remedy"]: event["reason"] for event in attempt.events("unavailable")}
    assert "no options" in reasons.pop("micro_batch")
    assert reason in reasons["recompute"] if reason else not reasons
