"""`bf16` takes the place of fp16 wherever the script asks for it, on a device that has it."""

import os

import pytest

SPELLINGS = """
    import numpy as np
    model, x = nn.Linear(2, 2), torch.full((1, 2), 1e5)
    @torch.autocast("cpu", torch.float16)
    def decorated():
        return model(x)
    with torch.amp.autocast(device_type="cpu", dtype=torch.float16):
        plain = model(x)
        with torch.autocast("cpu"):
            nested = model(x)
    with torch.cpu.amp.autocast(dtype=torch.float16):
        old = model(x)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.0001), torch.amp.GradScaler("cpu", 4)
    scaler.scale(plain.float().sum()).backward()
    scaler.step(optimizer)
    is_finite = bool(np.isfinite([plain.detach().numpy(), np.asarray(old.detach())]).all())
    answer([sorted({str(y.dtype) for y in (plain, nested, old, decorated())}), is_finite])
"""
FP16 = {"half_precision", "bf16_possible"}


@pytest.mark.skipif("LAUNCHER_TEST_PYTHON" in os.environ, reason="older releases have no fp16 on a CPU")
@pytest.mark.parametrize(
    ("remedies", "answer", "facts", "applied"),
    [
        ({}, [["torch.float16"], False], FP16, set()),
        ({"bf16": True}, [["torch.bfloat16"], True], FP16, {"bf16"}),
        ({"bf16": True, "fp32": True}, [["torch.float32"], True], {"half_precision"}, {"fp32"}),
    ],
)
def test_every_spelling_of_autocast(probed, remedies, answer, facts, applied):
    attempt = probed(SPELLINGS, **remedies)
    assert (attempt.answer, attempt.names("fact"), attempt.names("applied")) == (answer, facts, applied)


@pytest.mark.parametrize(("capability", "is_possible"), [((7, 5), False), ((8, 0), True)])
def test_a_gpu_is_asked_only_once_the_script_has_started_it(probed, capability, is_possible):
    attempt = probed(
        f"""
        started = False  # a stand-in for a GPU
        torch.cuda.amp.common.amp_definitely_not_available = lambda: False
        torch.cuda.is_initialized = lambda: started and sys._getframe(1).f_code.co_name == "_has_bf16"
        torch.cuda.get_device_capability = lambda: {capability} if started else os._exit(3)
        torch.autocast("cuda")
        started = True
        train(torch.optim.SGD([weight()], 1.0))
        """
    )
    assert ("bf16_possible" in attempt.names("fact")) == is_possible
    assert ("bf16" in attempt.events("abilities")[0]["unavailable"]) != is_possible


FSDP1 = "fsdp.FullyShardedDataParallel(model, device_id=cpu, mixed_precision=fsdp.MixedPrecision({}))"


@pytest.mark.skipif("LAUNCHER_TEST_PYTHON" in os.environ, reason="older releases shard only on CUDA")
@pytest.mark.parametrize(
    ("shard", "dtype", "report"),
    [
        (FSDP1.format("torch.half"), "torch.bfloat16", "applied"),
        (FSDP1.format("torch.half, keep_low_precision_grads=True"), "torch.float16", "unavailable"),
        (
            "fsdp.fully_shard(model, mp_policy=fsdp.MixedPrecisionPolicy(torch.half))",
            "torch.bfloat16",
            "applied",
        ),
    ],
)
def test_fsdp(probed, shard, dtype, report):
    attempt = probed(
        f"""
        from torch.distributed import fsdp
        join()
        model, cpu = nn.Linear(4, 2), torch.device("cpu")
        model = {shard}
        output = model(torch.ones(1, 4))
        output.sum().backward()
        answer(str(output.dtype))
        meet()
        """,
        world=2,
        bf16=True,
    )
    assert (attempt.answer, attempt.names(report)) == (dtype, {"bf16"})
