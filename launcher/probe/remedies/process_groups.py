"""Reports the back ends and time-outs of process groups, and applies the remedy `timeout_scale`."""

from __future__ import annotations

import inspect
from datetime import timedelta
from typing import Any

from ...shared.events import GroupMade
from ..core import Probe
from ..patching import around, around_everywhere


def install(torch: Any, probe: Probe) -> None:
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    shortest = timedelta.max
    stores: list[Any] = []  # from a rendezvous, until its group is made

    def scaled(timeout: timedelta) -> timedelta:
        nonlocal shortest
        if "timeout_scale" in probe.remedies:
            timeout *= probe.remedies["timeout_scale"]
            probe.applied("timeout_scale")
        if timeout < shortest:
            shortest = timeout
            probe.emit(GroupMade(timeout.total_seconds()))
        return timeout

    def with_timeout(original: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("timeout"), timedelta):
            kwargs["timeout"] = scaled(kwargs["timeout"])
        return original(*args, **kwargs)

    def rendezvous(original: Any, *args: Any, **kwargs: Any) -> Any:
        for store, rank, world in with_timeout(original, *args, **kwargs):
            stores.append(store)
            yield store, rank, world

    def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        # By this call torch has filled in the back end and its default time-out, for every group.
        with probe.guard("following a process group"):
            backend = str(inspect.signature(original).bind(*args, **kwargs).arguments.get("backend"))
            if "nccl" in backend or (backend == "undefined" and torch.distributed.is_nccl_available()):
                probe.fact("nccl")
            # NCCL's first collective waits in the store, whose time-out torch has set again by now.
            while stores:
                store = stores.pop()
                store.set_timeout(scaled(store.timeout))
        return with_timeout(original, *args, **kwargs)

    around(c10d, "rendezvous", rendezvous)
    around(c10d, "_new_process_group_helper", new_group)
    around_everywhere(c10d, "split_group", with_timeout)  # without a time-out it takes its parent's
