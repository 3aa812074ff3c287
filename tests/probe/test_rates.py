"""`lr_scale` and `skip_batches`. Each script answers with how far its weight has moved."""

import pytest

SCRIPTS = {
    "a scheduler": """
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            train(optimizer)
            scheduler.step()
        expected = 1.75
    """,
    "a rate set at every step": """
        for rate in (1.0, 2.0):
            optimizer.param_groups[0]["lr"] = rate
            train(optimizer)
        expected = 3
    """,
    "two resumes": """
        for _ in range(3):
            train(optimizer)
            state = optimizer.state_dict()
            optimizer = torch.optim.SGD([w], lr=99.0)
            optimizer.load_state_dict(state)
        expected = 3
    """,
    "a tensor rate": """
        optimizer.param_groups[0]["lr"] = torch.tensor(1.0)
        train(optimizer, 2)
        expected = 2
    """,
    "a subclass": """
        class Child(torch.optim.SGD):
            def step(self, closure=None):
                return super().step(closure)
        train(Child([w], lr=1.0), 2)
        expected = 2
    """,
    "a wrapper that hands its rate on": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        join()
        train(ZeroRedundancyOptimizer([w], torch.optim.SGD, lr=1.0), 2)
        expected = 2
    """,
    "a closure that sets the rate": """
        def closure():
            optimizer.param_groups[0]["lr"] *= 2
            w.grad = torch.ones_like(w)
        optimizer.step(closure), optimizer.step(closure=closure)
        expected = 6
    """,
    "a step that raises": """
        try:
            optimizer.step(lambda: 1 / 0)
        except ZeroDivisionError:
            train(optimizer)
        expected = 1
    """,
}
START = """
        w = weight()
        optimizer = torch.optim.SGD([w], lr=1.0)
"""


@pytest.mark.parametrize("case", SCRIPTS)
def test_the_rate_is_scaled_exactly_once(probed, case):
    attempt = probed(f"{START}{SCRIPTS[case]}\n        answer(-w.item() / expected)", lr_scale=0.25)
    assert attempt.answer == 0.25
    assert attempt.names("applied") == {"lr_scale"}


def test_an_optimizer_without_a_rate_is_reported(probed):
    attempt = probed(
        """
        class Own(torch.optim.Optimizer):
            def step(self):
                pass
        train(Own([weight()], {"lr": None}))
        """,
        lr_scale=0.5,
    )
    assert (attempt.names("applied"), attempt.names("unavailable")) == (set(), {"lr_scale"})


def test_skipped_steps_hold_for_every_optimizer(probed):
    attempt = probed(
        """
        weights = [weight(), weight()]
        optimizers = [torch.optim.SGD([w], lr=1.0) for w in weights]
        for grad in (1, 10, 100, 1000):
            for optimizer in optimizers:
                train(optimizer, grad=grad)
        answer([-w.item() for w in weights])
        """,
        skip_batches="2-3",
    )
    assert attempt.answer == [1001, 1001]
    assert (attempt.beat().step, attempt.names("applied")) == (4, {"skip_batches"})
