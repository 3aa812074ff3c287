"""Stand-ins for the names in `on_gpu.py`. They show the launcher a GPU's errors, in torch's wording."""

import math
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

TYPE, BACKEND = "cpu", "gloo"
BLOCKS = 3
MEGABYTE = 2**20
_KERNEL = (
    "TensorCompare.cu:112: _assert_async_cuda_kernel: block: [0,0,0], thread: [0,0,0] Assertion `` failed."
)
_ASSERTION = """CUDA error: device-side assert triggered
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""

_state = SimpleNamespace(cap=math.inf, alive=[], peak=0.0, has_failed=False, reads=0)


class ReLU(nn.ReLU):
    """A layer whose live outputs count as the device's memory, and at which a late error surfaces."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if _state.has_failed:
            raise RuntimeError(_ASSERTION)
        output = super().forward(x)
        _state.alive = [each for each in _state.alive if not each[0].expired()]
        held, request = sum(size for _, size in _state.alive), output.nbytes / MEGABYTE
        if held + request > _state.cap:
            raise _out_of_memory(request, held, spare=0)
        _state.alive.append((StorageWeakRef(output.untyped_storage()), request))
        _state.peak = max(_state.peak, held + request)
        return output


def _out_of_memory(request: float, held: float, spare: float) -> Exception:
    return torch.cuda.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {request:.2f} MiB. GPU 0 has a total capacity of 8.00 GiB of "
        f"which 7.00 GiB is free. {_state.cap:.2f} MiB allowed; Of the allocated memory {held:.2f} MiB is "
        f"allocated by PyTorch, and {spare:.2f} MiB is reserved by PyTorch but unallocated."
    )


def prepare(megabytes: float | None = None) -> None:
    _state.cap = megabytes or math.inf


def peak_megabytes() -> float:
    return _state.peak


def fragment() -> None:
    if not has_expandable_segments():
        raise _out_of_memory(request=380, held=40, spare=360)


def has_expandable_segments() -> bool:
    return "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


def fail_in_a_kernel() -> None:
    print(_KERNEL, file=sys.stderr)
    _state.has_failed = True
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        raise RuntimeError(_ASSERTION)  # the failing kernel


def synchronize() -> None:
    pass


def occupy() -> Callable[[], bool]:
    """Here a call of `tolist` counts as a wait. That is how the probe reads its check of the weights."""
    original, before = torch.Tensor.tolist, _state.reads

    def tolist(tensor: torch.Tensor) -> Any:
        _state.reads += 1
        return original(tensor)

    def has_waited() -> bool:
        torch.Tensor.tolist = original
        return _state.reads > before

    torch.Tensor.tolist = tolist
    return has_waited


def in_two_replicas(model: nn.Module) -> nn.DataParallel:
    """torch's own `forward` and `gather` run, but nothing is copied between devices."""
    nn.parallel.scatter_gather.Gather = SimpleNamespace(apply=lambda _, dim, *parts: torch.cat(parts, dim))
    wrapper = nn.DataParallel(model)
    vars(wrapper).update(
        device_ids=[0, 0],
        output_device=0,
        dim=0,
        src_device_obj=torch.device(TYPE),
        scatter=lambda args, kwargs, ids: ([(x,) for x in args[0].chunk(len(ids))], [kwargs] * len(ids)),
        replicate=lambda module, ids: [module] * len(ids),
        parallel_apply=lambda _, inputs, kwargs: [model(*args, **kwargs[0]) for args in inputs],
    )
    return wrapper
