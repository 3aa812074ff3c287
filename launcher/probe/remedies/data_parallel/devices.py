"""Makes `cuda:0`, which DataParallel scripts hard-code, another GPU on each rank."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

import torch

from .group import RankGroup


def put_own_first(ranks: RankGroup) -> None:
    """Rotate CUDA_VISIBLE_DEVICES so that this rank's GPU comes first.

    The other GPUs stay visible, or a script's `if device_count() > 1` would skip DataParallel. The rotation
    happens just before CUDA first reads the variable, because many scripts set it themselves.
    """

    @functools.lru_cache(maxsize=None)
    def rotate() -> None:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            count = torch.cuda._device_count_nvml() if hasattr(torch.cuda, "_device_count_nvml") else -1
            listed = ",".join(map(str, range(ranks.local_world if count < 0 else count)))
        gpus = [gpu for gpu in listed.replace(" ", "").split(",") if gpu not in ("", "-1")]
        if 0 < len(gpus) < ranks.local_world:
            ranks.give_up(f"{ranks.local_world} ranks would share {len(gpus)} GPU(s); lower nproc")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[ranks.local_rank :] + gpus[: ranks.local_rank])

    def after_rotation(function: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            rotate()
            return function()

        return call

    for name in ("_cuda_getDeviceCount", "_cuda_init"):
        if hasattr(torch._C, name):
            setattr(torch._C, name, after_rotation(getattr(torch._C, name)))
