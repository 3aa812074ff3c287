"""The operations that DINOv2 takes from xformers, in plain torch, for any precision."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class BlockDiagonalMask:
    """The layout of batches that were joined into one sequence. It is never made into a matrix."""

    def __init__(self, lengths: list[int]) -> None:
        self._lengths = lengths  # of each sample
        self._batch_sizes = [1] * len(lengths)  # upstream sets this by name

    @classmethod
    def from_seqlens(cls, lengths: list[int]) -> BlockDiagonalMask:
        return cls(lengths)

    @classmethod
    def from_tensor_list(cls, batches: list[Tensor]) -> tuple[BlockDiagonalMask, Tensor]:
        mask = cls([batch.shape[1] for batch in batches for _ in range(len(batch))])
        mask._batch_sizes = [len(batch) for batch in batches]
        return mask, _join(batches)

    def split(self, joined: Tensor) -> list[Tensor]:
        """The batches in a tensor of [1, position, ...], each as [sample, position, ...]."""
        shapes, first = [], 0
        for size in self._batch_sizes:
            shapes.append((size, self._lengths[first]))
            first += size
        parts = joined.split([size * length for size, length in shapes], dim=1)
        return [part.reshape(*shapes[index], *part.shape[2:]) for index, part in enumerate(parts)]


fmha = SimpleNamespace(BlockDiagonalMask=BlockDiagonalMask)
unbind = torch.unbind


def memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: BlockDiagonalMask | None = None
) -> Tensor:
    """Attention on tensors of [sample, position, head, feature].

    Crops of one size are an ordinary batch, so torch's fused kernels take them without a mask. For ViT-L's
    44,000 joined tokens, a mask would mean 2 billion scores for each head.
    """
    if attn_bias is not None:
        return _join(list(map(memory_efficient_attention, *map(attn_bias.split, (query, key, value)))))
    return scaled_dot_product_attention(*(each.transpose(1, 2) for each in (query, key, value))).transpose(
        1, 2
    )


def scaled_index_add(into: Tensor, index: Tensor, source: Tensor, scaling: Tensor, alpha: float) -> Tensor:
    return into.index_add(0, index, source * scaling, alpha=alpha)


def index_select_cat(sources: list[Tensor], indices: list[Tensor]) -> Tensor:
    return torch.cat([source.index_select(0, indices[n]).flatten() for n, source in enumerate(sources)])


def _join(batches: list[Tensor]) -> Tensor:
    return torch.cat([batch.flatten(0, 1) for batch in batches]).unsqueeze(0)
