"""The plain-torch operations that `dinov2_vitl` gives upstream in place of xformers'."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from harness import ROOT


@pytest.fixture(scope="module")
def ops():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "recipes" / "dinov2_vitl" / "plain_ops.py")))


def test_joined_crops_attend_as_under_a_block_diagonal_mask(ops):
    batches = [torch.randn(size, length, 3, 2, 4, dtype=torch.float64) for size, length in [(2, 5), (3, 2)]]
    mask, joined = ops.fmha.BlockDiagonalMask.from_tensor_list(batches)
    assert all(map(torch.equal, mask.split(joined), batches))
    query, key, value = ops.unbind(joined, 2)
    allowed = torch.block_diag(*(torch.ones(length, length) for length in (5, 5, 2, 2, 2))).bool()
    scores = (torch.einsum("bqhf,bkhf->bhqk", query, key) / 2).masked_fill(~allowed, -torch.inf)
    expected = torch.einsum("bhqk,bkhf->bqhf", scores.softmax(-1), value)
    torch.testing.assert_close(ops.memory_efficient_attention(query, key, value, attn_bias=mask), expected)
