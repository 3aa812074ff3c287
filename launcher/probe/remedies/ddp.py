"""The remedy `ddp`: runs an `nn.DataParallel` script on several ranks, with DDP in DataParallel's place."""

from __future__ import annotations

from typing import Any

from ..core import Probe

INSTALL_LAST = True  # it waits for the other ranks, diverts file operations and may end the process


def install(torch: Any, probe: Probe) -> None:
    if probe.remedies.get("one_device") or not probe.claimed:  # a rank's helper processes must not join
        return
    from .data_parallel import devices, forward, side_effects
    from .data_parallel.group import RankGroup

    ranks = RankGroup(probe)
    if ranks.world == 1:
        probe.unavailable("ddp", "there is only one rank; set nproc")
        return
    probe.unsupported["autosave"] = "the ranks of the remedy ddp cannot be run dry"
    try:
        ranks.join()
        devices.put_own_first(ranks)
        forward.install(torch.nn.DataParallel, ranks)
        if ranks.rank > 0:
            side_effects.disable(probe)
    except Exception as error:  # going on would leave several copies of the script writing the same files
        ranks.give_up(f"setting it up failed with {error!r}")
