"""The operations that DINOv2 calls. Two take only fp16, as in the release that it pins."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


class BlockDiagonalMask:
    def __init__(self, lengths, batch_sizes=None):
        self.lengths, self._batch_sizes = lengths, batch_sizes

    @classmethod
    def from_seqlens(cls, lengths):
        return cls(lengths)

    @classmethod
    def from_tensor_list(cls, tensors):
        mask = cls([x.shape[1] for x in tensors for _ in x], [len(x) for x in tensors])
        return mask, torch.cat([x.reshape(1, -1, *x.shape[2:]) for x in tensors], dim=1)

    def split(self, joined):
        lengths = torch.tensor(self.lengths).split(self._batch_sizes)
        parts = joined.split([int(group.sum()) for group in lengths], dim=1)
        return [x.reshape(size, -1, *x.shape[2:]) for x, size in zip(parts, self._batch_sizes, strict=True)]


fmha = SimpleNamespace(BlockDiagonalMask=BlockDiagonalMask)
unbind = torch.unbind


def memory_efficient_attention(query, key, value, attn_bias=None):
    mask = None
    if attn_bias is not None:
        sequence = torch.repeat_interleave(torch.tensor(attn_bias.lengths))
        mask = sequence[:, None] == sequence
    heads = (x.transpose(1, 2).float() for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads, attn_mask=mask).transpose(1, 2).to(query.dtype)


def scaled_index_add(into, index, source, scaling, alpha):
    _only_half(into)
    return into.index_add(0, index, source * scaling, alpha=alpha)


def index_select_cat(sources, indices):
    _only_half(sources[0])
    return torch.cat([source[index].flatten() for source, index in zip(sources, indices, strict=True)])


def _only_half(tensor):
    if tensor.dtype != torch.half:
        raise RuntimeError(f"this kernel is fp16 only, and got {tensor.dtype}")
