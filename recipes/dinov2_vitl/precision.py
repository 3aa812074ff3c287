"""Lets DINOv2 compute in whichever precision FSDP was given, by the config or by a remedy."""

from __future__ import annotations

import logging
import os
from importlib import import_module
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor

_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
logger = logging.getLogger("dinov2")


def record(model: Any) -> None:
    """Put the types that FSDP really uses into config.yaml, where upstream's evaluation looks for its own."""
    config, has_changed = model.cfg, False
    for role in ("student", "teacher"):
        for part, module in getattr(model, role).items():
            types = config.compute_precision[role][part].mixed_precision
            used = {key: _NAMES[getattr(module.mixed_precision, key)] for key in types}
            has_changed |= used != dict(types)
            types.update(used)
            logger.info(f"{role} {part} computes in {used['param_dtype']}")
    if has_changed:
        if "ibot_head" not in model.student:  # the same module as dino_head
            for role in ("student", "teacher"):
                config.compute_precision[role].ibot_head = config.compute_precision[role].dino_head
        torch.distributed.barrier()  # every rank has written its own by now
        if torch.distributed.get_rank() == 0:
            OmegaConf.save(config, os.path.join(config.train.output_dir, "config.yaml"))


def repair_weight_norm(device: torch.device) -> None:
    """The heads end in a weight norm, for which torch 2.0 has no CUDA kernel in bf16."""

    def through_fp32(direction: Tensor, length: Tensor, dim: int) -> Tensor:
        if direction.dtype is not torch.bfloat16:
            return torch._weight_norm(direction, length, dim)
        return torch._weight_norm(direction.float(), length.float(), dim).bfloat16()

    ones = torch.ones(1, 1, dtype=torch.bfloat16, device=device)
    try:
        torch._weight_norm(ones, ones, 0)
    except RuntimeError:
        vars(import_module("torch.nn.utils.weight_norm")).update(_weight_norm=through_fp32)
