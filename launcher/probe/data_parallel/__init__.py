"""The remedies for a script that `nn.DataParallel` has failed: `ddp`, and `one_device` behind it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..state import Probe


def install(torch: Any, probe: Probe) -> None:
    # The class is patched in place, so subclasses, `.module` and the `module.` prefix of its keys all stay.
    if probe.remedies.get("one_device"):
        _use_one_device(torch.nn.DataParallel, probe)
    elif probe.remedies.get("ddp") and probe.claimed:  # a rank's helper processes must not join
        _use_ddp(torch.nn.DataParallel, probe)


def _use_one_device(data_parallel: Any, probe: Probe) -> None:
    call = data_parallel.__call__

    @functools.wraps(call)
    def on_first_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        # With a single device DataParallel neither replicates nor gathers.
        self.device_ids = self.device_ids[:1]
        probe.applied("one_device")
        return call(self, *args, **kwargs)

    data_parallel.__call__ = on_first_device


def _use_ddp(data_parallel: Any, probe: Probe) -> None:
    from . import devices, followers, stand_in
    from .ranks import Ranks

    ranks = Ranks(probe)
    if ranks.world == 1:
        probe.unavailable("ddp", "there is only one rank; set nproc")
        return
    try:
        ranks.join()
        devices.put_own_first(ranks)
        stand_in.install(data_parallel, ranks)
        if ranks.rank > 0:
            followers.mute(probe)
    except Exception as error:  # going on would leave several copies of the script writing the same files
        ranks.give_up(f"setting it up failed with {error!r}")
