"""Repairs DINOv2's use of FSDP, which it wrote against the private parts of torch 2.0."""

from __future__ import annotations

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.fsdp._runtime_utils import _reshard

_HAS_HANDLE_LISTS = "handles" in inspect.signature(_reshard).parameters  # until torch 2.0.1


def repair() -> None:
    from dinov2 import fsdp
    from dinov2.train.ssl_meta_arch import SSLMetaArch

    def free(module: Any) -> None:
        """Drop the teacher's gathered weights, or its next forward pass would miss the moving average."""
        if not fsdp.is_sharded_fsdp(module):
            return
        for handle in module._handles if _HAS_HANDLE_LISTS else [module._handle]:
            if handle and not handle.needs_unshard():  # old releases assert that there is something to free
                _reshard(module, *(([handle], [True]) if _HAS_HANDLE_LISTS else (handle, True)))

    fsdp.free_if_fsdp = free
    fsdp.FSDPCheckpointer._load_file = _load_file
    if not _HAS_HANDLE_LISTS:
        # Upstream lets its four FSDP roots share `_streams`, which is gone. Each root waits for its own
        # streams, so it is sound to leave them apart.
        SSLMetaArch.fsdp_synchronize_streams = lambda self: None


def repair_unsharded(model: Any) -> None:
    """FSDP does not shard for one rank, and torch 2.0 then refuses to save shards. Later ones save it all."""
    from dinov2 import fsdp

    if _HAS_HANDLE_LISTS and not any(map(fsdp.is_sharded_fsdp, model.modules())):
        fsdp.StateDictType = SimpleNamespace(LOCAL_STATE_DICT=fsdp.StateDictType.FULL_STATE_DICT)


def _load_file(checkpointer: Any, path: str) -> Any:
    """From torch 2.6, `weights_only` refuses the shards. Only the run's own checkpoint is exempt."""
    trust = {"weights_only": False} if path == checkpointer.get_checkpoint_file() else {}
    return torch.load(path, map_location="cpu", **trust)
