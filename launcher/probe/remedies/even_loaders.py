"""The remedy `even_loaders`: a pass over a training loader ends on all ranks when it ends on one.

The ranks agree before each batch, which also works for a loader without a length. The loaders that fed
training in the failed attempt also get the shortest `len`, as loops and schedules are derived from that.
"""

from __future__ import annotations

import json
import threading
from contextlib import suppress
from typing import Any

from ..core import Probe
from ..passes import passes_of


def install(torch: Any, probe: Probe) -> None:
    distributed = torch.distributed
    lengths: dict[str, int] = {}
    with suppress(FileNotFoundError):
        lengths = json.loads(probe.run_folder.loader_lengths.read_bytes())

    def goes_on(has_batch: bool) -> bool:
        # A collective from a prefetching thread would get in the way of the script's own.
        if not (probe.claimed and distributed.is_initialized() and threading.get_ident() == probe.thread):
            return has_batch
        device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
        flag = torch.tensor([has_batch], dtype=torch.int32, device=device)
        distributed.all_reduce(flag, distributed.ReduceOp.MIN)
        all_have = bool(flag.cpu().numpy()[0])  # not `item`, which a fast-forward answers from its tape
        if has_batch and not all_have:
            probe.applied("even_loaders")
        return all_have

    def cut(label: str, length: int) -> int:
        shortest = lengths.get(f"{probe.rank}:{label}", length)
        if shortest < length:
            probe.applied("even_loaders")
        return shortest

    passes = passes_of(probe)
    passes.goes_on, passes.cut = goes_on, cut
