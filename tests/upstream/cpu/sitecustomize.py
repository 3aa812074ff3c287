"""A stand-in for CUDA and nothing else: what a trainer puts on a GPU stays on the CPU, and NCCL is gloo.

It knows no trainer and repairs none. STAND_IN_CAPABILITY is the pretended GPU's major version, such as 7.
"""

import functools
import inspect
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, _init_utils
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

CPU = torch.device("cpu")


def force(owner, name, **forced):
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args, **kwargs):
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.arguments.update(forced)
        return original(*bound.args, **bound.kwargs)

    setattr(owner, name, call)


def on_cpu(original):
    def moved(value):
        return CPU if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value

    @functools.wraps(original)
    def call(*args, **kwargs):
        return original(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})

    return call


def linear(x, weight, bias=None, original=torch.nn.functional.linear):
    """Sums in fp32 and rounds, as a GPU does. The CPU's own fp16 kernel is a hundred times slower."""
    if x.dtype is not weight.dtype or x.dtype not in (torch.float16, torch.bfloat16):
        return original(x, weight, bias)
    return original(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


torch.nn.functional.linear = linear
for owner, name in [(torch, "tensor"), (torch, "zeros"), (torch, "ones"), (torch.Tensor, "to")]:
    setattr(owner, name, on_cpu(getattr(owner, name)))
torch.cuda.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 0))
force(dist, "barrier", device_ids=None)
torch.Tensor.cuda = lambda self, *_, **__: self
torch.cuda.set_device = lambda *_: None
torch.cuda.synchronize = lambda *_: None
force(dist, "init_process_group", backend="gloo")
force(DistributedDataParallel, "__init__", device_ids=None, output_device=None)
force(FullyShardedDataParallel, "__init__", device_id=CPU)
# These insist on a GPU for the first broadcast of the weights.
_init_utils._check_module_states_for_sync_module_states = lambda *_: None
_init_utils._check_params_for_sync_module_states = lambda *_: None
if torch.__version__ < (2, 1):
    import old_torch  # noqa: F401
else:
    force(ShardedGradScaler, "__init__", device="cpu")

if capability := os.environ.get("STAND_IN_CAPABILITY"):
    # torch itself would go on to use a GPU that it is told of, so only the launcher's question is answered.
    torch.cuda.is_initialized = lambda: sys._getframe(1).f_code.co_filename.endswith(
        ("fsdp.py", "precision.py")
    )
    torch.cuda.get_device_capability = lambda *_: (int(capability), 0)
