"""The remedy `one_device`: makes `nn.DataParallel` use only its first device. The fallback after `ddp`."""

from __future__ import annotations

import functools
from typing import Any

from ..core import Probe

INSTALL_LAST = True  # where `ddp` would be, which it replaces


def install(torch: Any, probe: Probe) -> None:
    # The class is patched in place, so subclasses, `.module` and the `module.` prefix of its keys all stay.
    call = torch.nn.DataParallel.__call__

    @functools.wraps(call)
    def on_first_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        # With a single device DataParallel neither replicates nor gathers.
        self.device_ids = self.device_ids[:1]
        probe.applied("one_device")
        return call(self, *args, **kwargs)

    torch.nn.DataParallel.__call__ = on_first_device
