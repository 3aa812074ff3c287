"""Reports, at the first step, what the remedies would find in the script if a failure called for them."""

from __future__ import annotations

import gc
import sys
import traceback
from typing import TYPE_CHECKING, Any

from .. import batch_options, out_of_memory
from ..model import blocks

if TYPE_CHECKING:
    from ..core import Probe

_HALF = 0.5  # the factor of `micro_batch` in the default ladder


def report(probe: Probe) -> dict[str, str]:
    """Emits the facts, and returns the remedies that cannot work, each with the reason."""
    torch, objects = sys.modules["torch"], gc.get_objects()

    def alive(cls: type) -> list[Any]:
        return [each for each in objects if issubclass(type(each), cls)]

    loaders = alive(torch.utils.data.DataLoader)
    models = out_of_memory.models_in([frame for frame, _ in traceback.walk_stack(None)])
    facts = {
        "uses_ddp": alive(torch.nn.parallel.DistributedDataParallel),
        "uses_data_parallel": alive(torch.nn.DataParallel),
        "uses_gpu": torch.cuda.is_initialized(),
        "has_loader": loaders,
        "has_models": models,
        "surveyed": True,
    }
    obstacles = {
        "recompute": blocks.obstacle(models) if models else None,
        "micro_batch": None if batch_options.change() else batch_options.obstacle(_HALF),
    }
    if not loaders:
        obstacles["skip_bad_samples"] = "the script has no DataLoader"
    elif all(isinstance(each.dataset, torch.utils.data.IterableDataset) for each in loaders):
        obstacles["skip_bad_samples"] = "its data set is an iterable one"
    for name in (name for name, holds in facts.items() if holds):
        probe.fact(name)
    return {name: reason for name, reason in obstacles.items() if reason and name not in probe.remedies}
