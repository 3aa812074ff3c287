"""Precision, DDP's flags, checkpointing, time-outs, loaders and kernel switches."""

import pytest

AUTOCAST = """
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    @torch.autocast("cpu")
    def decorated():
        return model(x)
    with torch.autocast(device_type="cpu", dtype=torch.bfloat16):
        plain = model(x)
    with torch.cpu.amp.autocast(True):
        old = model(x)
    answer(sorted({str(y.dtype) for y in (plain, old, decorated())}))
"""


@pytest.mark.parametrize(("remedies", "dtype"), [({}, "torch.bfloat16"), ({"fp32": True}, "torch.float32")])
def test_fp32_turns_off_every_spelling_of_autocast(probed, remedies, dtype):
    attempt = probed(AUTOCAST, world=1, **remedies)
    assert attempt.answer == [dtype]
    assert (attempt.names("fact"), attempt.names("applied")) == ({"half_precision"}, set(remedies))


def test_a_model_that_is_cast_to_half_is_reported(probed):
    source = "train(torch.optim.SGD([nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))], lr=1.0))"
    attempt = probed(source, fp32=True)
    assert "cast to half" in attempt.events("abilities")[0]["unavailable"]["fp32"]
    assert (attempt.names("applied"), attempt.names("unavailable")) == (set(), {"fp32"})


DDP = """
    from torch.utils.checkpoint import checkpoint
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(2, 2), nn.Linear(2, 2)
        def forward(self, x, step):
            x = self.body(x)
            {forward}
            return x.sum()
    join()
    model = nn.parallel.DistributedDataParallel(Net(), {options})
    {then}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        model(torch.ones(1, 2), step).backward()
        optimizer.step()
"""
VARYING = "x = x if step % 2 else self.head(x)"
TWICE = "x = checkpoint(self.head, checkpoint(self.head, x, use_reentrant=True), use_reentrant=True)"
SEARCH = {"find_unused_parameters": True}


@pytest.mark.parametrize(
    ("forward", "options", "then", "error", "facts", "remedies"),
    [
        (VARYING, "", "", "finished reduction", set(), SEARCH),
        (TWICE, "", "", "ready only once", {"checkpointing"}, {"non_reentrant": True}),
        (TWICE, "", "", "ready only once", {"checkpointing"}, {"static_graph": True}),
        (
            VARYING,
            "static_graph=True",
            "",
            "has changed",
            {"static_graph"},
            {"static_graph": False, **SEARCH},
        ),
        (
            VARYING,
            "",
            "model._set_static_graph()",
            "has changed",
            {"static_graph"},
            {"static_graph": False, **SEARCH},
        ),
        (
            "x = checkpoint(self.head, x, use_reentrant=True)",
            "find_unused_parameters=True",
            "",
            "ready only once",
            {"checkpointing", "find_unused_parameters"},
            {"find_unused_parameters": False},
        ),
    ],
)
def test_a_real_ddp_error_is_cured(probed, forward, options, then, error, facts, remedies):
    source = DDP.format(forward=forward, options=options, then=then)
    broken = probed(source, code=1)
    assert error in broken.events("exception")[0]["message"]
    assert broken.names("fact") == facts
    cured = probed(source, **remedies)
    assert (cured.names("applied"), cured.names("fact")) == (set(remedies), facts)


def test_time_outs_are_scaled_for_every_group(probed):
    attempt = probed(
        """
        from datetime import timedelta
        join(timeout=timedelta(seconds=100))
        groups = [dist.group.WORLD, dist.new_group([0])]
        answer([group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups])
        """,
        timeout_scale=3.0,
    )
    assert (attempt.answer, attempt.names("applied")) == ([300, 5400], {"timeout_scale"})


@pytest.mark.parametrize(
    ("remedies", "workers"), [({}, 2), ({"loader_workers": 0.5}, 1), ({"loader_workers": 0}, 0)]
)
def test_loader_workers(probed, remedies, workers):
    attempt = probed(
        """
        def count(batch):
            return getattr(torch.utils.data.get_worker_info(), "num_workers", 0)
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=count, persistent_workers=True, prefetch_factor=3,
            timeout=200, multiprocessing_context="fork",
        )
        answer([*loader, *loader])
        """,
        world=1,
        **remedies,
    )
    assert attempt.answer == [workers] * 4
    assert (attempt.names("fact"), attempt.names("applied")) == ({"loader_workers"}, set(remedies))
    assert len(attempt.events("start")) == len(attempt.events("exit")) == 1


def test_kernels_stay_off_when_the_script_turns_them_on(probed):
    attempt = probed(
        """
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        cudnn.enabled = True
        states = [cudnn.enabled]
        with cudnn.flags(enabled=True), cuda.sdp_kernel(enable_flash=True, enable_math=False):
            states += [cudnn.enabled, cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()]
            answer([states, cuda.math_sdp_enabled()])
        """,
        world=1,
        cudnn_off=True,
        plain_attention=True,
    )
    assert attempt.answer == [[False] * 4, True]
    assert attempt.names("applied") == {"cudnn_off", "plain_attention"}


def test_xformers_and_flash_attn_are_replaced(probed):
    """Both need CUDA. Their stand-ins have the real signatures, and kernels that always fail."""
    attempt = probed(
        """
        from pathlib import Path
        Path("xformers").mkdir(), Path("flash_attn").mkdir()
        Path("xformers/ops.py").write_text(
            "def memory_efficient_attention(query, key, value, attn_bias=None, p=0.0, scale=None, *,"
            "op=None): 1/0"
        )
        Path("flash_attn/__init__.py").write_text("from flash_attn.flash_attn_interface import *")
        rest = "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), "
        rest += "alibi_slopes=None): 1/0\\n"
        Path("flash_attn/flash_attn_interface.py").write_text(
            f"def flash_attn_func(q, k, v, {rest}"
            f"def flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, {rest}"
        )
        from xformers.ops import memory_efficient_attention
        from flash_attn import flash_attn_func, flash_attn_varlen_qkvpacked_func

        def expected(q, k, v, **options):
            heads_first = (t.transpose(1, 2) for t in (q, k, v))
            return nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)

        class LowerTriangularMask:
            def materialize(self, shape, dtype, device):
                return torch.full(shape, -float("inf"), dtype=dtype).triu(1)

        same = torch.testing.assert_close
        qkv = torch.randn(2, 5, 3, 4, 8)
        q, k, v = qkv.unbind(2)
        causal = expected(q, k, v, is_causal=True)
        same(memory_efficient_attention(q, k, v, op=None), expected(q, k, v))
        same(memory_efficient_attention(q[:, :, 0], k[:, :, 0], v[:, :, 0]), expected(q, k, v)[:, :, 0])
        same(memory_efficient_attention(q, k, v, attn_bias=LowerTriangularMask()), causal)
        same(flash_attn_func(q, k, v, causal=True), causal)
        same(flash_attn_func(q[:, -2:], k, v, causal=True), causal[:, -2:])
        same(flash_attn_func(q, k, v, window_size=(0, 0)), v)
        same(flash_attn_func(q, k[:, :, :1], v[:, :, :1]), expected(q, *(t[:, :, [0] * 4] for t in (k, v))))
        ends = torch.tensor([0, 5, 10])
        same(flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ends, 5, causal=True), causal.flatten(0, 1))
        try:
            flash_attn_func(q, k, v, alibi_slopes=torch.ones(4))
        except ZeroDivisionError:
            answer("the real kernel ran")
        """,
        world=1,
        plain_attention=True,
    )
    assert attempt.answer == "the real kernel ran"
    assert "alibi_slopes" in attempt.events("unavailable")[0]["reason"]


def test_a_torch_without_expandable_segments_is_reported(probed):
    attempt = probed("answer([int(part) for part in torch.__version__.split('.')[:2]])", world=1)
    assert [event["name"] for event in attempt.events("fact")] == ["old_allocator"] * (
        attempt.answer < [2, 1]
    )
