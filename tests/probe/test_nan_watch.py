"""What the NaN watch stops, and what it leaves alone."""

import pytest

SCALED = """
    if not hasattr(torch.amp, "GradScaler"):
        answer("no scaler for the CPU")
        sys.exit()
    w = nn.Parameter(torch.ones(1))
    optimizer, scaler = torch.optim.SGD([w], lr=0.125), torch.amp.GradScaler("cpu")
    for step in range(1, 61):
        optimizer.zero_grad()
        scaler.scale(w.sum() * (float("inf") if {overflows} else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
"""


def scaled(probed, overflows):
    return skip_if_answered(probed(SCALED.format(overflows=overflows), code=None))


def skip_if_answered(attempt):
    if (attempt.cwd / "answer.json").exists():
        pytest.skip(attempt.answer)
    return attempt


def test_silent_divergence_stops_within_a_few_steps(probed):
    attempt = probed(
        """
        optimizer = torch.optim.SGD([weight()], lr=1.0)
        try:
            train(optimizer, 10)
            train(optimizer, 100, grad=float("nan"))
        except BaseException:
            pass
        """,
        code=1,
    )
    (event,) = attempt.events("nonfinite")
    assert 11 <= event["step"] <= 16
    assert attempt.losses[-1][0] == event["step"]
    assert "the weights are not finite" in attempt.stderr
    assert attempt.events("exit") == []


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "os._exit(0)"])
def test_weights_spoilt_by_the_last_step_are_no_success(probed, ending):
    attempt = probed(
        f"""
        def main():
            optimizer = torch.optim.SGD([weight()], lr=1.0)
            train(optimizer)
            train(optimizer, grad=float("inf"))
        main()
        import gc; gc.collect()
        {ending}
        """,
        code=1,
    )
    assert [event["step"] for event in attempt.events("nonfinite")] == [2]


def test_a_script_that_skips_every_batch_for_its_bad_weights_is_stopped(probed):
    attempt = probed(
        """
        w = weight()
        optimizer = torch.optim.SGD([w], lr=1.0)
        for batch in torch.utils.data.DataLoader(range(1000)):
            answer(batch.item())
            if w.isfinite():
                train(optimizer, grad=float("nan") if batch == 2 else 1.0)
        """,
        code=1,
    )
    assert attempt.answer < 20


@pytest.mark.parametrize("healthy_steps", range(4))
def test_a_script_that_restores_its_own_weights_is_left_alone(probed, healthy_steps):
    attempt = probed(f"""
        w = weight()
        optimizer = torch.optim.SGD([w], lr=1.0)
        train(optimizer, {healthy_steps})
        train(optimizer, 2, grad=float("nan"))
        w.data.zero_()
        train(optimizer, 8)
    """)
    assert attempt.events("exit")[0]["finite"]


def test_healthy_oddities_are_left_alone(probed):
    attempt = probed("""
        w, huge = weight(), nn.Parameter(torch.full((9,), 3e38))
        mask = nn.Parameter(torch.tensor([0.0, -float("inf")]))
        frozen = nn.Parameter(torch.tensor([float("nan")]), requires_grad=False)
        others = [nn.Parameter(torch.ones(2, dtype=torch.complex64)), nn.Parameter(torch.ones(0))]
        optimizer = torch.optim.SGD([w, huge, mask, frozen, *others], lr=1.0)
        for step in range(30):
            optimizer.zero_grad()
            loss = w.sum() * (float("nan") if step % 3 == 0 else 1)
            loss.backward()
            if loss.isfinite():
                optimizer.step()
    """)
    assert [(e["step"], e["finite"]) for e in attempt.events("exit")] == [(20, True)]


def test_steps_that_a_scaler_skips_are_left_alone(probed):
    attempt = scaled(probed, "step % 5 == 0").ended(0)
    assert attempt.beat().step == 60
    assert attempt.losses[:2] == [(1, 1.0), (2, 0.875)]  # not times the scale


@pytest.mark.parametrize(("since", "step"), [(0, 33), (5, 37), (34, 60)])
def test_a_scaler_that_skips_every_step_is_a_failure(probed, since, step):
    (event,) = scaled(probed, f"step > {since}").ended(1).events("nonfinite")
    assert (event["since"], event["step"]) == (since, step)
    assert "loss scale" in event["what"]


@pytest.mark.parametrize(("grad", "facts"), [("1.0", set()), ("float('nan')", {"nonfinite_loss"})])
def test_an_exception_says_whether_nan_came_before_it(probed, grad, facts):
    attempt = probed(
        f"""
        optimizer = torch.optim.SGD([weight()], lr=1.0)
        train(optimizer)
        train(optimizer, grad={grad})
        raise RuntimeError("Expected to have finished reduction")
        """,
        code=1,
    )
    assert attempt.names("fact") == facts
    assert len(attempt.losses) == 2


def test_one_ranks_shard_is_judged_without_the_others(probed):
    attempt = probed(
        """
        from torch.distributed import fsdp
        if not hasattr(fsdp, "fully_shard") or not hasattr(torch.cpu.Stream, "record_event"):
            answer("no FSDP for the CPU")
            sys.exit()
        rank = join()
        model = fsdp.fully_shard(nn.Linear(4, 4), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(torch.ones(1, 4)).sum().backward()
            optimizer.step()
        meet()
        if rank == 1:
            model.weight.to_local().data[0, 0] = float("nan")
        """,
        world=2,
        code=None,
    )
    skip_if_answered(attempt).ended(0, 1)
    assert attempt.events("exit")[0]["finite"] and attempt.events("nonfinite", 1)
