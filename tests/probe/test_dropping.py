"""The remedy `drop_bad_updates` inside the ranks: which updates it drops, and what it leaves behind."""

import os

import pytest


def run(probed, source, world=None, code=0):
    attempt = probed(source, world, code=None, drop_bad_updates=True)
    assert attempt.codes == [code] * (world or 1), attempt.stderr
    assert not [event for event in attempt.events("warning") if "traceback" in event]
    return attempt


def dropped(attempt, rank=0):
    return [event["step"] for event in attempt.events("dropped", rank)]


# Each makes the update of `step` from `loss()`. The script clears no gradient by setting it to None.
UPDATES = {
    "accumulated and clipped": """
        for part in (loss(), model(x).sum()):
            part.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if not (reference and is_bad):
            optimizer.step()
    """,
    "in a closure": """
        closure = lambda: (value := loss(), value.backward())[0]
        result = closure() if reference and is_bad else optimizer.step(closure=closure)
        assert result.isnan() == is_bad
    """,
    "under a loss scaler": """
        scaler.scale(loss()).backward()
        scaler.step(optimizer)
        scaler.update()
    """,
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=list(UPDATES))
def test_a_bad_batch_leaves_no_trace_in_weights_or_statistics(probed, update):
    source = f"""
def final(reference):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=0.5), nn.Linear(3, 1))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", 4.0) if "scaler" in {update!r} else None
    for step in range(1, 41):
        x, is_bad = torch.randn(8, 3), step in (1, 37)
        model.train(not (reference and is_bad))
        loss = lambda: model(x / 0 if is_bad else x).square().mean()
        {update.strip()}
        optimizer.zero_grad(set_to_none=False)
    return torch.cat([t.flatten() for t in model.state_dict().values() if t.is_floating_point()]).tolist()
answer([final(False), final(True)])
"""
    if "scaler" in update and "LAUNCHER_TEST_PYTHON" in os.environ:
        pytest.skip("older releases scale only on CUDA")
    attempt = run(probed, source)
    assert attempt.answer[0] == attempt.answer[1]
    assert dropped(attempt) == [1, 37]


def test_each_optimizer_is_judged_alone_and_nothing_leaks_into_the_next_step(probed):
    attempt = run(
        probed,
        """
        g, d = weight(), weight()
        for_g, for_d = torch.optim.SGD([g], 1.0), torch.optim.SGD([d], 1.0)
        for step in range(1, 6):
            d.sum().backward()
            for_d.step()
            for_d.zero_grad()
            ((g + 0 * d).sum() * (float("nan") if step == 3 else 1)).backward()
            for_g.step()
            for_g.zero_grad()
        answer([g.item(), d.item()])
        """,
    )
    assert (attempt.answer, dropped(attempt)) == ([-4, -5], [3])


@pytest.mark.skipif("LAUNCHER_TEST_PYTHON" in os.environ, reason="older releases shard only on CUDA")
@pytest.mark.parametrize(
    "wrap",
    [
        "nn.parallel.DistributedDataParallel(model)",
        "fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'), use_orig_params=True)",
        "fsdp.fully_shard(model)",
    ],
    ids=["DDP", "FSDP", "FSDP2"],
)
def test_all_ranks_drop_an_update_that_is_bad_in_one_shard(probed, wrap):
    source = f"""
        from torch.distributed import fsdp
        rank = join()
        model = nn.Linear(4, 2, bias=False)
        nn.init.zeros_(model.weight)
        model = {wrap}
        optimizer = torch.optim.SGD(model.parameters(), 1 / 4)
        for step in range(1, 7):
            optimizer.zero_grad()
            output = model(torch.ones(1, 4))
            (output * torch.tensor([1, float("nan") if (step, rank) == (3, 0) else 1])).sum().backward()
            optimizer.step()
        answer(output.tolist())
        meet()
    """
    attempt = run(probed, source, world=2)
    assert (attempt.answer, dropped(attempt, 0), dropped(attempt, 1)) == ([[-4, -4]], [3], [3])


@pytest.mark.parametrize(
    ("is_bad", "steps"),
    [("step > 10", range(11, 16)), ("step % 2 == 0", range(2, 21, 2))],
    ids=["in a row", "in all"],
)
def test_past_the_cap_it_is_a_nan_again(probed, is_bad, steps):
    source = f"""
        optimizer = torch.optim.SGD([weight()], 1.0)
        for step in range(1, 100):
            train(optimizer, grad=float("nan") if {is_bad} else 1.0)
    """
    attempt = run(probed, source, code=1)
    assert dropped(attempt) == list(steps)
    assert attempt.events("nonfinite") and attempt.events("nan_clue")[0]["source"] == "model"


def test_a_training_that_ends_on_dropped_updates_is_doubted(probed):
    attempt = run(probed, "o = torch.optim.SGD([weight()], 1.0); train(o, 9); train(o, 3, float('inf'))")
    assert "The last 3 updates were dropped" in attempt.events("doubt")[0]["text"]
