"""A stand-in for xformers and CUDA, so that the unedited DINOv2 trains on a CPU with real FSDP over gloo.

DINOv2 imports xformers before it does anything else, which makes this the place to redirect CUDA from.
"""

import functools
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

CPU = torch.device("cpu")


def _force(owner, name, **forced):
    original = getattr(owner, name)
    setattr(
        owner, name, functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs | forced))
    )


def _vit_toy(**kwargs):
    vits = sys.modules["dinov2.models.vision_transformer"]
    block = functools.partial(vits.Block, attn_class=vits.MemEffAttention)
    return vits.DinoVisionTransformer(embed_dim=32, depth=4, num_heads=2, block_fn=block, **kwargs)


def _set_device(_):
    """Called once, when all of DINOv2 is imported and nothing is built yet."""
    sys.modules["dinov2.models.vision_transformer"].vit_toy = _vit_toy
    sys.modules["dinov2.train.ssl_meta_arch"].SSLMetaArch.to = lambda self, device: self
    # FSDP has had one handle per module, and no `_streams`, since torch 2.1.
    FSDP._streams = None
    fsdp = sys.modules["dinov2.fsdp"]
    fsdp.free_if_fsdp = lambda x: x._handle and _runtime_utils._reshard(x, x._handle, True)


_tensor = torch.tensor
torch.tensor = lambda *args, device=None, **kwargs: _tensor(*args, **kwargs)
torch.Tensor.cuda = lambda self, **_: self
torch.cuda.set_device = _set_device
torch.cuda.synchronize = lambda: None
_force(dist, "init_process_group", backend="gloo")
_force(FSDP, "__init__", device_id=CPU, sync_module_states=False)
_force(ShardedGradScaler, "__init__", device="cpu", init_scale=1024.0)
_force(torch, "load", weights_only=False)
