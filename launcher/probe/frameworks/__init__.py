"""Support for training frameworks, one file for each.

Most frameworks need none, because they train through torch, which the probe already watches. To add one,
write `NAME.py` here with a function `install(torch, probe)`, and add NAME to `_FRAMEWORKS`.

That function is called in every process that imports torch. So it must not import the framework:
`probe.patch_method` and `probe.after_import` wait until the script does. A fork server calls it before it
knows the attempt, so a patch must read `probe.settings` and `probe.remedies` only when it is called.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ..core import Probe

_FRAMEWORKS = ("deepspeed", "fsdp", "fsdp2", "lightning", "transformers")


def install(torch: Any, probe: Probe) -> None:
    for name in _FRAMEWORKS:
        import_module(f".{name}", __name__).install(torch, probe)
