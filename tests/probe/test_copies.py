"""What the probe wraps can still be pickled, copied and compiled by TorchScript."""

import os
import subprocess

import pytest
from probe.bench import PYTHON

WRAPPED = (
    "torch.save, torch.load, torch.autograd.backward, torch.Tensor.backward, os._exit, torch.optim.LBFGS.step"
)


def test_wrapped_functions_are_pickled_by_name(probed):
    attempt = probed(
        f"""
        import pickle
        torch.optim.LBFGS([weight()])  # its class is wrapped from now on
        answer([pickle.loads(pickle.dumps(each)) is each for each in ({WRAPPED})])
        """
    )
    assert attempt.answer == [True] * 6


@pytest.mark.skipif("LAUNCHER_TEST_PYTHON" in os.environ, reason="it need have nothing but torch")
def test_an_optimizer_of_the_scripts_own_is_loaded_where_there_is_no_probe(probed):
    attempt = probed(
        f"""
        import cloudpickle
        class Own(torch.optim.Optimizer):
            def step(self):
                self.param_groups[0]["params"][0].data -= 1
        optimizer = Own([weight()], {{}})
        train(optimizer, 2)
        with open("copy.pkl", "wb") as file:
            cloudpickle.dump((optimizer, {WRAPPED}), file)
        """
    )
    load = "import pickle; o = pickle.load(open('copy.pkl', 'rb'))[0]; o.step(); print(o.param_groups)"
    loaded = subprocess.run([PYTHON, "-c", load], cwd=attempt.cwd, capture_output=True, text=True)
    assert attempt.beat().step == 2 and "tensor([-3.]" in loaded.stdout, loaded.stderr


@pytest.mark.parametrize("remedies", [{}, {"plain_attention": True, "fp32": True}])
def test_torchscript_compiles_calls_of_wrapped_functions(probed, remedies):
    attempt = probed(
        """
        @torch.jit.script
        def attend(x: torch.Tensor) -> torch.Tensor:
            y = nn.functional.scaled_dot_product_attention(x, x, x).sum()
            torch.autograd.backward([y])
            return y
        x = torch.ones(1, 1, 2, 2, requires_grad=True)
        answer([attend(x).item(), x.grad.sum().item()])
        """,
        **remedies,
    )
    assert attempt.answer == pytest.approx([4, 4])
