"""Real FSDP and FSDP2 models on two gloo ranks."""

import os

import pytest

pytestmark = [
    pytest.mark.skipif("LAUNCHER_TEST_PYTHON" in os.environ, reason="older releases shard only on CUDA"),
    pytest.mark.parametrize(
        "shard",
        [
            "fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'), mixed_precision=fsdp.MixedPrecision(torch.bfloat16))",  # noqa: E501
            "fsdp.fully_shard(model, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))",
        ],
        ids=["FSDP", "FSDP2"],
    ),
]

MODEL = """
    from torch.distributed import fsdp
    rank = join()
    model = nn.Linear(4, 2, bias=False)
    nn.init.zeros_(model.weight)
    model = {shard}
    optimizer = torch.optim.SGD(model.parameters(), 1 / 16)
    for step in range(1, {steps} + 1):
        optimizer.zero_grad()
        output = model(torch.ones(1, 4))
        (output.float() * torch.tensor([1, {factor}])).sum().backward()
        optimizer.step()
    answer(str(output.dtype))
    meet()
"""


@pytest.mark.parametrize(("fp32", "dtype"), [({}, "torch.bfloat16"), ({"fp32": True}, "torch.float32")])
def test_steps_losses_and_remedies(probed, shard, fp32, dtype):
    attempt = probed(MODEL.format(shard=shard, steps=3, factor=1), world=2, lr_scale=0.5, **fp32)
    assert attempt.losses == [(1, 0), (2, -0.25), (3, -0.5)]
    assert (attempt.answer, attempt.names("applied")) == (dtype, {"lr_scale", *fp32})
    assert attempt.events("abilities")[0]["available"] == ["nan_watch", "lr_scale", "fp32"]


def test_nan_in_one_ranks_shard(probed, shard):
    source = MODEL.format(shard=shard, steps=100, factor="float('nan') if step == 6 else 1")
    attempt = probed(source, world=2, code=None)
    (event,) = attempt.events("nonfinite", rank=1)
    assert attempt.codes == [1, 1] and 6 <= event["step"] <= 12
