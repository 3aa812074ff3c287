"""The remedy `plain_attention`: replaces the fused attention kernels of torch, xformers and flash-attn.

Torch is switched to its math backend. The other two are replaced by plain tensor operations, with their
arguments bound by name against the installed version's own signature. A call that asks for something with no
plain form here goes to the real kernel, and is reported.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, Callable

from ..core import Probe
from ..patching import around_everywhere, pin

Arguments = dict  # the arguments of a call, by name

_TORCH_BACKENDS = {"flash": False, "mem_efficient": False, "cudnn": False, "math": True}
_FLASH_FUNCTIONS = tuple(
    f"flash_attn_{lengths}{packing}func"
    for lengths in ("", "varlen_", "unpadded_")
    for packing in ("", "kvpacked_", "qkvpacked_")
)


class _Unsupported(Exception):
    pass


def install(torch: Any, probe: Probe) -> None:
    for backend, enabled in _TORCH_BACKENDS.items():  # scripts and libraries set these switches too
        pin(torch._C, f"_set_sdp_use_{backend}", enabled)
    if not getattr(torch.backends.cuda, "flash_sdp_enabled", lambda: True)():
        probe.applied("plain_attention")
    _replace_library_kernels(probe)


def _replace_library_kernels(probe: Probe) -> None:
    def replace(module: Any, name: str, plain: Callable[[Arguments], Any]) -> None:
        def advice(original: Any, *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(original).bind(*args, **kwargs)
            call.apply_defaults()
            try:
                result = plain(call.arguments)
            except _Unsupported as argument:
                probe.unavailable(
                    "plain_attention", f"{name} is called with {argument}, which has no plain form"
                )
                return original(*args, **kwargs)
            probe.applied("plain_attention")
            return result

        around_everywhere(module, name, advice)

    def replace_flash(module: Any) -> None:
        for name in _FLASH_FUNCTIONS:
            replace(module, name, _flash)

    probe.after_import(
        "xformers.ops", lambda module: replace(module, "memory_efficient_attention", _xformers)
    )
    probe.after_import("flash_attn.flash_attn_interface", replace_flash)


def _attend(
    query: Any, key: Any, value: Any, bias: Any, dropout: float, scale: float | None, cap: float = 0
) -> Any:
    """Attention on tensors of [..., position, feature]. The scores are in fp32, as in the kernels."""
    torch = sys.modules["torch"]
    wide = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(wide) @ key.to(wide).transpose(-2, -1)
        scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
        if cap:
            scores = cap * torch.tanh(scores / cap)
        if bias is None:
            weights = scores.softmax(-1)
        else:
            # A query that may see no key gets zeros from the kernels, and NaN from a softmax.
            blind = bias.isneginf().all(-1, keepdim=True)
            weights = (scores + bias.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)
        if dropout:
            weights = torch.nn.functional.dropout(weights, dropout)
        return weights.to(value.dtype) @ value


def _xformers(call: Arguments) -> Any:
    """A call of xformers' attention, on tensors of [batch, position, (groups,) (heads,) feature]."""
    torch = sys.modules["torch"]
    query, key, value = (call[name].movedim(1, -2) for name in ("query", "key", "value"))
    bias: Any = call.get("attn_bias")
    if hasattr(bias, "materialize"):
        bias = bias.materialize((*query.shape[:-1], key.shape[-2]), dtype=torch.float32, device=query.device)
    elif bias is not None and not isinstance(bias, torch.Tensor):
        raise _Unsupported(type(bias).__name__)
    result = _attend(query, key, value, bias, call.get("p", 0), call.get("scale"))
    return result.movedim(-2, 1).contiguous().to(call.get("output_dtype") or result.dtype)


def _flash(call: Arguments) -> Any:
    """A call of flash-attn, on tensors of [batch, position, heads, feature]. `cu_seqlens` drops the batch."""
    torch = sys.modules["torch"]
    for name in ("alibi_slopes", "block_table", "return_attn_probs"):
        if call.get(name) is not None and call[name] is not False:
            raise _Unsupported(name)
    if "qkv" in call:
        query, key, value = call["qkv"].unbind(-3)
    else:
        query = call["q"]
        key, value = call["kv"].unbind(-3) if "kv" in call else (call["k"], call["v"])
    query_ends = call.get("cu_seqlens", call.get("cu_seqlens_q"))
    if query_ends is None:
        return _flash_sequence(call, query, key, value)
    query_lengths = query_ends.diff().tolist()
    key_lengths = call.get("cu_seqlens_k", query_ends).diff().tolist()
    sequences = zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths))
    return torch.cat([_flash_sequence(call, *sequence) for sequence in sequences])


def _flash_sequence(call: Arguments, query: Any, key: Any, value: Any) -> Any:
    torch = sys.modules["torch"]
    shared = query.shape[-2] // key.shape[-2]  # query heads for each key head
    key, value = (tensor.repeat_interleave(shared, -2) for tensor in (key, value))
    query, key, value = (tensor.transpose(-3, -2) for tensor in (query, key, value))
    left, right = call.get("window_size", (-1, -1))
    if call.get("causal"):
        right = 0
    bias = None
    if left >= 0 or right >= 0:
        # flash-attn aligns the last query with the last key.
        queries, keys = (torch.arange(-tensor.shape[-2], 0, device=query.device) for tensor in (query, key))
        ahead = keys - queries[:, None]
        hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
        bias = torch.zeros(hidden.shape, device=query.device).masked_fill(hidden, float("-inf"))
    result = _attend(
        query, key, value, bias, call["dropout_p"], call["softmax_scale"], call.get("softcap", 0)
    )
    return result.transpose(-3, -2).contiguous()
