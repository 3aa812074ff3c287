"""`micro_batch` changes a script's own options, and must observe what that does."""

import pytest

SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default={batch})
parser.add_argument("--eval-batch-size", type=int, default=64)
parser.add_argument("--{accumulation}", dest="{accumulation}", type=int, default=1)
parser.add_argument("--max-steps", type=int, default=12)
parser.parse_args([], args := parser.parse_args([]))  # parsed twice, and changed once
count = getattr(args, "{accumulation}")
torch.manual_seed(0)
model, data = nn.Linear(4, 1).double(), torch.randn(160, 4).double()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
for index, x in enumerate(torch.utils.data.DataLoader(data, {size})):
    ({loss}).backward()
    {each}
    if (index + 1) % {every} == 0:
        optimizer.step()
        optimizer.zero_grad()
    if {stop}:
        break
answer(model.weight.tolist()[0])
"""
PLAIN = {
    "batch": 8,
    "accumulation": "grad_accum",
    "size": "args.batch_size",
    "loss": "model(x).square().mean() / count",
    "each": "",
    "every": "count",
    "stop": "False",
}


def script(**parts):
    return SCRIPT.format(**{**PLAIN, **parts})


@pytest.mark.parametrize(
    "parts",
    [{}, {"stop": "index + 1 == args.max_steps * count"}, {"loss": "model(x).square().sum()"}],
)
def test_it_is_the_same_experiment(probed, parts):
    plain, halved = probed(script(**parts)), probed(script(**parts), micro_batch=0.5)
    assert halved.answer == pytest.approx(plain.answer) and halved.beat().step == plain.beat().step
    assert (halved.names("applied"), halved.events("doubt")) == ({"micro_batch"}, [])


@pytest.mark.parametrize(
    ("parts", "seen"),
    [
        ({"size": "args.batch_size // count"}, "2 backward passes on batches of 2"),
        ({"size": 8}, "2 backward passes on batches of 8"),
        ({"each": "index % count == count - 1 or optimizer.zero_grad()"}, "clears the gradients"),
        ({"every": 1}, "1 backward pass on batches of 4"),
    ],
)
def test_options_that_mean_something_else_end_the_rank(probed, parts, seen):
    attempt = probed(script(**parts), code=1, micro_batch=0.5)
    assert seen in attempt.events("unavailable")[0]["reason"] and not attempt.names("applied")


@pytest.mark.parametrize("parts", [{"every": 1}, {"size": "args.batch_size // count"}])
def test_a_mistake_is_not_taken_for_a_share_of_the_ranks(probed, parts):
    attempt = probed(script(**parts), world=2, code=1, micro_batch=0.5)
    assert "micro_batch" in attempt.names("unavailable") and not attempt.names("applied")


@pytest.mark.parametrize(
    ("parts", "doubt"),
    [
        ({"loss": "model(x).square().mean()"}, "not seen to be divided"),
        ({"loss": "model(x).square().sum() / count"}, "not seen to be divided"),
        ({"each": "schedule.step()"}, "advances with each micro-batch"),
        ({"stop": "index + 1 == args.max_steps"}, "its max_steps counts micro-batches"),
        ({"stop": "index == 13"}, "counts its steps in micro-batches"),
    ],
)
def test_what_else_may_have_changed_is_a_doubt(probed, parts, doubt):
    (event,) = probed(script(**parts), micro_batch=0.5).events("doubt")
    assert doubt in event["text"]


def test_micro_batches_that_spill_into_the_next_epoch_are_a_doubt(probed):
    loader = "torch.utils.data.DataLoader(data, args.batch_size)"
    epochs = "((i, x) for _ in range(2) for i, x in enumerate(torch.utils.data.DataLoader(data[:20], 4)))"
    attempt = probed(script().replace(f"enumerate({loader})", epochs), micro_batch=0.5)
    assert "an epoch's last ones" in attempt.events("doubt")[0]["text"]


@pytest.mark.parametrize(
    ("parts", "reason"),
    [({"batch": 5}, "would be 2.5"), ({"accumulation": "accuracy"}, "no options for both")],
)
def test_a_script_whose_options_do_not_fit_is_left_alone(probed, parts, reason):
    plain, remedied = probed(script(**parts)), probed(script(**parts), micro_batch=0.5)
    assert remedied.answer == plain.answer and reason in remedied.events("unavailable")[0]["reason"]
