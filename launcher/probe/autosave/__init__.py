"""Autosave: the launcher's own checkpoints, for a script that has none or too few.

- **Record.** At a step's end `autosaver` has `capture` take all that `objects` can reach from the script's
  variables. The `tape` holds the numbers that the script has read from tensors, and `next_step` what the step
  after the save did. `obstacles` notices what cannot be repeated.
- **Fast-forward.** After a restart `fast_forward` runs the script's own loop dry up to that step, with
  `dry_models` and `dry_batches` in place of the work, and `muting` in place of its effects.
- **Land.** `restore` and `scalars` put the state back, and `written_files` the script's files. `position` and
  `next_step` confirm it.

Only what must see the script's start is loaded at once. The rest waits for the first update.
"""

from __future__ import annotations

from importlib import import_module

from ...checkpoints.autosaves import Orders
from ..core import Probe
from . import clocks  # noqa: F401 (it notes when the process began)
from .loaders import Loaders
from .randomness import FirstState
from .start_up import StartUp


def install(probe: Probe) -> None:
    orders = Orders.read(probe.folder.autosave_orders)
    first_state, loaders = FirstState(probe, repeat=bool(orders.targets)), Loaders(probe, orders)
    start_up = StartUp(probe)

    def start() -> None:
        if probe.claimed and probe.steps.autosaver is None:
            module = import_module(".autosaver", __name__)
            probe.steps.autosaver = module.Autosaver(probe, orders, first_state, loaders, start_up)

    probe.after_import("torch", loaders.install)
    probe.on("update", start)
