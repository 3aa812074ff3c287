"""The remedies that the probe applies, by patching torch.

To add the remedy NAME, write `NAME.py` in this folder with a function `install(torch, probe)`. Nothing else
in the probe has to name it. The function is called once in each process, cold or warm, as soon as torch is
imported, and only if NAME is in force. It should:

- read the remedy's value from `probe.remedies`. A remedy that holds for one stage is there only while that
  stage trains, so its patch must look each time that it is called;
- call `probe.applied(NAME)` once it has seen the remedy take effect, or `probe.unavailable(NAME, reason)`.

Such files are installed in the order of their names, but those that set `INSTALL_LAST` come after the rest.

`precision`, `ddp_options`, `process_groups`, `loaders` and `rates` are not named after a remedy. They are in
every run, as their patches also observe the trainer, and look up their remedies whenever they are called.
"""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..core import Probe


def install(torch: Any, probe: Probe) -> None:
    """Install each remedy that is in force, in any stage, and has a file of its name here."""
    staged = probe.settings.staged.values() if probe.has_settings else ()
    modules = {}
    for name in sorted(set(probe.remedies).union(*staged)):
        if os.path.isfile(os.path.join(os.path.dirname(__file__), f"{name}.py")):
            with probe.guard(f"installing {name}"):
                modules[name] = import_module(f".{name}", __name__)
    for name in sorted(modules, key=lambda name: getattr(modules[name], "INSTALL_LAST", False)):
        with probe.guard(f"installing {name}"):
            modules[name].install(torch, probe)
