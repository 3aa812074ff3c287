"""What `launch check` and the probe agree on: a variable, and three files in each attempt's folder."""

from __future__ import annotations

from typing import NamedTuple

GUARDS_VARIABLE = "LAUNCHER_CHECK_GUARDS"  # which of `files` and `network` Python must guard
MIRROR = "root"  # the folder in the scratch folder that stands for `/`, where there are no overlays

ORDERS_FILE = "rehearsal.json"
CUE_FILE = "cue"  # rank 0 makes it when it has done what was ordered, and waits to be stopped
POISONED_FILE = "poisoned"  # a rank has put NaN into its weights


class Orders(NamedTuple):
    """What an attempt is to do. Steps count from its first real one, and 0 stands for never."""

    cue_step: int = 0
    cue_seconds: float = 0.0  # if given: after this long at the latest, and sooner once it has saved
    poison_step: int = 0
