"""Gives DINOv2 each of xformers' kernels that works on this GPU, in this precision.

That xformers imports says little. A build for another torch has no kernels, 0.0.36 has no attention without
mslk, and before 0.0.22.post1 stochastic depth is for fp16 only. So each kernel is tried, forward and
backward, and compared with plain torch.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import checkout
import plain_ops
import torch
from torch import Tensor

TOLERANCE = 0.05  # of the largest value; bf16 rounds to 0.004
logger = logging.getLogger("dinov2")


class Trial:
    """Small calls of each operation, as a backbone makes them. Each returns its result, then its inputs."""

    def __init__(self, backbone: Any) -> None:
        self.width, self.heads = backbone.embed_dim, backbone.num_heads
        self.device, self.dtype = backbone.compute_device, backbone.mixed_precision.param_dtype

    def attention(self, ops: Any) -> list[Tensor]:
        batch, joined = (
            self._random(*shape, 3, self.heads, self.width // self.heads) for shape in [(2, 37), (1, 84)]
        )
        mask = ops.fmha.BlockDiagonalMask.from_seqlens([37, 37, 5, 5])
        mask._batch_sizes = [2, 2]
        whole = ops.memory_efficient_attention(*ops.unbind(batch, 2), attn_bias=None)
        parts = mask.split(ops.memory_efficient_attention(*ops.unbind(joined, 2), attn_bias=mask))
        return [torch.cat([each.flatten() for each in (whole, *parts)]), batch, joined]

    def stochastic_depth(self, ops: Any) -> list[Tensor]:
        tokens, scaling = self._random(4, 37, self.width), self._random(self.width)
        index = torch.tensor([3, 1]).to(self.device)
        chosen = ops.index_select_cat([tokens.flatten(1)], [index]).view(2, 37, self.width)
        return [
            ops.scaled_index_add(tokens.clone(), index, chosen, scaling=scaling, alpha=2.0),
            tokens,
            scaling,
        ]

    def swiglu(self, forward: Any) -> list[Tensor]:
        from dinov2.layers import SwiGLUFFNFused

        layer = SwiGLUFFNFused(self.width, 4 * self.width).to(self.device, self.dtype)
        tokens = self._random(2, 37, self.width)
        return [forward(layer, tokens), tokens]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.device, self.dtype).requires_grad_()


def choose(xformers: Any, backbones: list[Any]) -> None:
    """Switch from plain torch to each kernel that passes its trial for all of these FSDP modules."""
    from dinov2.layers import SwiGLUFFN, SwiGLUFFNFused

    def passes(call: Callable[[Trial, Any], list[Tensor]], fused: Any, plain: Any) -> bool:
        fault = next(filter(None, (_fault(call, Trial(each), fused, plain) for each in backbones)), None)
        verdict = f"plain torch, as xformers' kernel fails here ({fault})" if fault else "xformers"
        logger.info(f"{call.__name__.replace('_', ' ')}: {verdict}")
        return not fault

    if passes(Trial.attention, xformers, plain_ops):
        checkout.use(xformers, "memory_efficient_attention", "unbind", "fmha")
    if passes(Trial.stochastic_depth, xformers, plain_ops):
        checkout.use(xformers, "scaled_index_add", "index_select_cat")
    has_swiglu = any(isinstance(module, SwiGLUFFNFused) for module in backbones[0].modules())
    is_fused = has_swiglu and not issubclass(SwiGLUFFNFused, SwiGLUFFN)
    if is_fused and not passes(Trial.swiglu, SwiGLUFFNFused.forward, SwiGLUFFN.forward):
        SwiGLUFFNFused.forward = SwiGLUFFN.forward  # the two name their weights alike


def _fault(call: Callable[[Trial, Any], list[Tensor]], trial: Trial, fused: Any, plain: Any) -> str | None:
    def outcome(ops: Any) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):  # the same inputs for both, and the run's own seed unspent
            result, *inputs = call(trial, ops)
        gradients = torch.autograd.grad(result, inputs, result.detach() / 8)
        return [each.detach().float() for each in (result, *gradients)]

    def is_close(found: Tensor, expected: Tensor) -> bool:
        return bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max())

    try:
        return None if all(map(is_close, outcome(fused), outcome(plain))) else "its result is wrong"
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
