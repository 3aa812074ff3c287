"""The rest of the stand-in for CUDA under torch 2.0, whose FSDP, loss scaler and fp16 exist only on a GPU."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import _init_utils, _runtime_utils
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

CPU = torch.device("cpu")


class Stream:
    """Also an event. On a CPU all has happened by the time that anything waits."""

    def wait_stream(self, *_):
        pass

    synchronize = record = wait_stream


class HalfKernels(TorchDispatchMode):
    """Computes in fp32 and rounds, where the CPU has no kernel for fp16."""

    lacking = set()  # remembered, as raising an error is slow

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._weight_norm_interface.default and args[0].dtype is torch.bfloat16:
            raise RuntimeError(
                "\"weight_norm_fwd_first_dim_kernel\" not implemented for 'BFloat16'"
            )  # as CUDA
        is_half = any(torch.is_tensor(each) and each.dtype is torch.half for each in args)
        if not (is_half and op in self.lacking):
            try:
                return op(*args, **kwargs)
            except RuntimeError as error:
                if "Half" not in str(error) or op._schema.is_mutable:
                    raise
                self.lacking.add(op)
        wide_args, wide_kwargs = tree_map(cast(torch.half, torch.float), (args, kwargs))
        result = op(*wide_args, **wide_kwargs)
        return tree_map(cast(torch.float, torch.half), result)


def cast(old, new):
    def convert(value):
        if torch.is_tensor(value) and value.dtype is old:
            return value.to(new)
        return new if value is old else value

    return convert


def all_reduce(tensor, *args, async_op=False, reduce=dist.all_reduce, **kwargs):
    wide = cast(torch.bfloat16, torch.float)(tensor)
    work = reduce(wide, *args, async_op=True, **kwargs)
    work.wait()
    tensor.copy_(wide)
    return work if async_op else None


def all_gather_into_tensor(output, tensor, group=None):
    as_bytes = output.detach().view(torch.uint8), tensor.detach().view(torch.uint8)
    dist.all_gather(list(as_bytes[0].chunk(dist.get_world_size(group))), as_bytes[1], group)


def reduce_scatter_tensor(output, tensor, group=None):
    total = tensor.clone()
    all_reduce(total, group=group)
    output.copy_(total.chunk(dist.get_world_size(group))[dist.get_rank(group)])


def check_and_unscale(scaler, gradients, found_inf, inverse_scale):
    """What the CUDA kernel does. Torch's own version for CPUs loops over single numbers."""
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale)


ShardedGradScaler._foreach_non_finite_check_and_unscale_cpu_ = check_and_unscale
dist.all_reduce = all_reduce
dist.all_gather_into_tensor, dist.reduce_scatter_tensor = all_gather_into_tensor, reduce_scatter_tensor
torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = Stream
torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.cuda.is_available = lambda: "fsdp" in sys._getframe(1).f_code.co_filename
torch.cuda.amp.grad_scaler.amp_definitely_not_available = lambda: False
torch.Tensor.record_stream = lambda *_: None
_init_utils._get_compute_device = lambda *_: CPU
_runtime_utils._to_kwargs = lambda args, kwargs, *_: ((args,), (kwargs,))
HalfKernels().__enter__()
