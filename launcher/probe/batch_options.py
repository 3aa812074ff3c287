"""Notes a script's options for the batch size and the accumulation, and changes them under `micro_batch`.

Their names only suggest what they mean. `remedies/micro_batch.py` observes what the change really does.

A script may parse before it imports torch, when the probe is not active yet: keep this file cheap.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from typing import Any

# In the environment, so that a spawned rank knows of its parent's change, and does not make it again.
_VARIABLE = "LAUNCHER_MICRO_BATCH"
NO_OPTIONS = "the script has no options for both the batch size and the gradient accumulation"
# The words that an option's name may have besides the one that marks it.
_OF_BATCH = {"size", "train", "training", "per", "device", "gpu", "micro", "mini", "local"}
_OF_ACCUMULATION = {"grad", "grads", "gradient", "gradients", "step", "steps", "iter", "iters", "freq", "num"}
_OF_LENGTH = ("step", "iter", "update", "batches")

found: list[int] = []  # the batch size and the accumulation that the script was last given, once it has both
lengths: dict[str, int] = {}  # its other options that may say how long it trains


def is_batch(name: str) -> bool:
    rest = set(name.lower().split("_")) - _OF_BATCH
    return len(rest) == 1 and rest <= {"batch", "batchsize", "bs", "bsz", "minibatch", "microbatch"}


def is_accumulation(name: str) -> bool:
    rest = set(name.lower().split("_")) - _OF_ACCUMULATION - {"batch", "batches", "n", "every"}
    return name == "update_freq" or (len(rest) == 1 and (rest == {"acc"} or rest.pop().startswith("accum")))


def adjust(options: Any, via: str) -> None:
    """`options` has the script's settings as its attributes. `via` is `parser`, or the name of a library."""
    values = {name: value for name, value in vars(options).items() if type(value) is int}
    batches = [name for name in values if is_batch(name) and values[name] > 0]
    accumulations = [name for name in values if is_accumulation(name) and values[name] > 0]
    # Beside a micro-batch, a plain `batch_size` is the total.
    batches = [name for name in batches if "micro" in name or "per_" in name] or batches
    if len(batches) != 1 or len(accumulations) != 1:
        return
    given = [values.pop(batches[0]), values.pop(accumulations[0])]
    made = change()
    if made and (given == made[1:] or via != made[0]):  # these values come from the changed ones
        return
    found[:] = given
    lengths.update((name, value) for name, value in values.items() if any(map(name.count, _OF_LENGTH)))
    factor = _factor()
    if factor and not obstacle(factor):
        batch, accumulation = round(given[0] * factor), round(given[1] / factor)
        setattr(options, batches[0], batch)
        setattr(options, accumulations[0], accumulation)
        os.environ[_VARIABLE] = f"{via} {batch} {accumulation}"


def change() -> list[Any]:
    """Where the options were changed, the new batch size and the new accumulation. Empty if they were not."""
    return [int(word) if word.isdecimal() else word for word in os.environ.get(_VARIABLE, "").split()]


def obstacle(factor: float) -> str | None:
    """Why the options that were found cannot take this factor."""
    if not found:
        return NO_OPTIONS
    for what, value in (("batch size", found[0] * factor), ("accumulation", found[1] / factor)):
        if abs(value - round(value)) > 1e-6 or value < 0.5:
            return f"its {what} would be {value:g}"
    return None


def _factor() -> float | None:
    import json

    from ..shared.paths import AttemptFolder
    from ..shared.variables import ATTEMPT_VARIABLE

    if not os.environ.get(ATTEMPT_VARIABLE):
        return None
    from pathlib import Path

    settings = json.loads(AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE])).settings.read_bytes())
    return settings["remedies"].get("micro_batch")
