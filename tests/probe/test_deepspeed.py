"""Real DeepSpeed engines on two gloo ranks, at each stage of ZeRO."""

import os

import pytest

pytestmark = [
    pytest.mark.skipif("LAUNCHER_TEST_PYTHON" in os.environ, reason="it need have nothing but torch"),
    pytest.mark.parametrize("stage", [1, 2, 3]),
]

# The loss is the sum of the weights plus 3, so Adam moves each weight by exactly its rate.
ENGINE = """
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so that nothing is compiled
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # a stand-in for a device that has it
    rank = join()
    model = nn.Linear(4, 1, bias=False)
    nn.init.zeros_(model.weight)
    zero = dict(stage={stage}, reduce_bucket_size=100, allgather_bucket_size=100)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 1 / 16),
        config=dict(train_micro_batch_size_per_gpu=1, zero_optimization=zero, **{config}),
    )
    def run(batches, factor=lambda batch: 1):
        for batch in range(1, batches + 1):
            output = engine(torch.ones(1, 4, dtype={dtype}))
            engine.backward((output.float().sum() + 3) * factor(batch))
            engine.step()
        return output
"""
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}}


def script(stage, body, **config):
    dtype = "torch.float16" if "fp16" in config else "torch.float32"
    return ENGINE.format(stage=stage, config=config, dtype=dtype) + f"    {body}\n    meet()"


def test_steps_losses_skipped_updates_and_the_cut(probed, stage):
    body = "run(12, lambda batch: 1e30 if batch == 5 else 1), answer(engine.skipped_steps)"
    attempt = probed(script(stage, body, gradient_accumulation_steps=2, **FP16), world=2, lr_scale=0.5)
    steps, losses = zip(*attempt.losses, strict=True)
    assert (attempt.answer, steps, attempt.beat().step) == (1, (1, 2, 3, 4, 5, 6), 6)
    assert losses[:2] + losses[3:] == pytest.approx([3, 2.875, 2.75, 2.625, 2.5], abs=0.01)
    assert attempt.events("abilities")[0]["available"] == ["nan_watch", "lr_scale", "fp32"]
    assert "bf16_possible" not in attempt.names("fact")
    assert attempt.names("applied") == {"lr_scale"} and "half_precision" in attempt.names("fact")


def test_fp32_replaces_its_own_precision(probed, stage):
    attempt = probed(script(stage, "answer(str(run(3).dtype))", **FP16), world=2, fp32=True)
    assert (attempt.answer, attempt.names("applied")) == ("torch.float32", {"fp32"})


@pytest.mark.parametrize(
    "config", [{}, {"fp16": {"enabled": True, "loss_scale": 8}}], ids=["NaN weights", "every update skipped"]
)
def test_a_diverged_engine_is_stopped(probed, stage, config):
    body = "run(300, lambda batch: float('nan') if batch > 5 else 1)"
    attempt = probed(script(stage, body, **config), world=2, code=None)
    found = [event for rank in range(2) for event in attempt.events("nonfinite", rank)]
    assert attempt.codes == [1, 1] and found and found[0]["step"] < 30, attempt.stderr
