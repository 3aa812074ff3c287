"""Steps, losses and other signs of progress."""

import pytest

from launcher.shared.loss_curve import last_stage


def test_steps_and_losses_are_recorded(probed):
    attempt = probed("train(torch.optim.SGD([weight()], lr=1.0), steps=6)")
    assert attempt.losses == [(step, 1.0 - step) for step in range(1, 7)]
    assert attempt.beat().step == 6
    assert attempt.beat().first_step_time > 0
    assert [(e["step"], e["finite"]) for e in attempt.events("exit")] == [(6, True)]
    assert attempt.events("abilities")[0]["available"] == ["nan_watch", "lr_scale", "fp32"]
    assert attempt.names("fact") == set()


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(
            """
            a, b = (torch.optim.SGD([weight()], lr=1.0) for _ in range(2))
            for _ in range(5):
                train(a), train(b)
            """,
            id="two optimizers",
        ),
        pytest.param(
            """
            class Child(torch.optim.SGD):
                def step(self, closure=None):
                    return super().step(closure)
            torch.optim.SGD([weight()], lr=1.0)
            train(Child([weight()], lr=1.0), 5)
            """,
            id="a subclass",
        ),
        pytest.param(
            """
            w = weight()
            train(torch.optim.SGD([w], lr=1.0), 2)
            train(torch.optim.Adam([w]), 3)
            """,
            id="a change of optimizer",
        ),
        pytest.param(
            """
            w = weight()
            optimizer = torch.optim.LBFGS([w])
            def closure():
                optimizer.zero_grad()
                loss = ((w - 1) ** 4).sum()
                loss.backward()
                return loss
            for _ in range(5):
                optimizer.step(closure)
            """,
            id="a closure",
        ),
    ],
)
def test_a_step_counts_once(probed, source):
    assert probed(source).beat().step == 5


def test_accumulated_losses_add_up_to_the_steps(probed):
    attempt = probed("""
        w = weight()
        optimizer = torch.optim.SGD([w], lr=1.0)
        for part in (1.0, 2.0):
            (w.sum() + part).backward()
        optimizer.step()
    """)
    assert attempt.losses == [(1, 3.0)]
    assert attempt.names("fact") == {"accumulates"}


def test_batches_and_forward_passes_are_progress(probed):
    attempt = probed("""
        from _launcher.probe.install import probe
        train(torch.optim.SGD([weight()], lr=1.0))
        before = probe.beat.ticks
        list(torch.utils.data.DataLoader(range(7)))
        batches = probe.beat.ticks - before
        model, deadline = nn.Identity(), time.time() + 60
        while probe.beat.ticks == before + batches and time.time() < deadline:
            model(1)
            time.sleep(0.05)
        answer([batches, probe.beat.ticks - before - batches])
    """)
    assert attempt.answer == [7, 1]


def test_values_are_not_read_on_every_step(probed):
    """On an accelerator, each step in which one is read would wait for the device."""
    attempt = probed("""
        reading, optimizer = set(), torch.optim.SGD([weight()], lr=1.0)
        def noting(original):
            return lambda tensor: reading.add(step) or original(tensor)
        for name in ("item", "tolist", "__bool__", "__float__"):
            setattr(torch.Tensor, name, noting(getattr(torch.Tensor, name)))
        for step in range(40):
            train(optimizer)
        answer(sorted(reading))
    """)
    assert attempt.answer == list(range(0, 40, 4))


def test_a_model_is_freed_when_the_script_drops_it(probed):
    attempt = probed("""
        import gc, weakref
        optimizer = torch.optim.SGD([weight()], lr=1.0)
        train(optimizer)
        watched = weakref.ref(optimizer.param_groups[0]["params"][0])
        del optimizer
        gc.collect()
        answer(watched() is None)
    """)
    assert attempt.answer


def test_a_fault_in_the_probe_is_one_warning(probed):
    attempt = probed(
        """
        from _launcher.probe.install import probe
        probe.losses.add = probe.weights.track = probe.weights.finite = None
        w = weight()
        train(torch.optim.SGD([w], lr=1.0), 9)
        answer(w.item())
        """,
        code=None,
    )
    assert (attempt.codes, attempt.answer) == ([0], -9)
    warnings = [event["text"] for event in attempt.events("warning")]
    assert len(warnings) == len(set(warnings)) == 3


def test_the_loss_curve_is_the_last_stages_without_what_was_trained_in_its_midst():
    def curve(*runs):
        return [step for step, _ in last_stage([(step, 0.0) for run in runs for step in run])]

    assert curve(range(1, 9), range(1, 4)) == [1, 2, 3]
    assert curve(range(1, 4), range(1, 50), range(4, 6)) == [1, 2, 3, 4, 5]
    assert curve([1, 2], [5, 6]) == [1, 2, 5, 6]
    assert curve() == []
