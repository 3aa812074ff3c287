"""Gives each call of `wandb.init` a run of its own, and the same one again after a restart.

The supervisor sets `WANDB_RUN_ID`, which alone would make one run of all calls. So each call takes a number,
and any but the first adds it to that id. A restarted script may skip the folds that it has finished, so a
call takes the number of the earlier call whose arguments are most like its own.
"""

from __future__ import annotations

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Mapping

from ...shared import metric_files
from ...shared.paths import AttemptFolder
from ...shared.variables import WANDB_VARIABLE
from ..core import Probe
from ..patching import around_everywhere

_DESCRIBING = ("entity", "project", "name", "group", "job_type", "tags", "config")
_CHOOSING = ("id", "run_id", "resume_from", "fork_from")  # with these the script says which run it wants
_BEFORE_ID = 3  # positional parameters


def install(wandb: Any, probe: Probe) -> None:
    def init(original: Any, *args: Any, **kwargs: Any) -> Any:
        claim, chosen = None, None
        with probe.guard("choosing a W&B run"), suppress(OSError):
            if len(args) <= _BEFORE_ID and _is_ours_to_choose(kwargs):
                claim, chosen = _choose(probe, kwargs)
                if chosen != os.environ[WANDB_VARIABLE]:
                    kwargs["id"] = chosen
        run = None
        try:
            run = original(*args, **kwargs)
            return run
        finally:
            if claim and getattr(run, "id", None) != chosen:  # it failed, or returned the run that was open
                with suppress(OSError):
                    claim.unlink()

    around_everywhere(wandb, "init", init)


def _is_ours_to_choose(arguments: dict[str, Any]) -> bool:
    ours, settings = os.environ.get(WANDB_VARIABLE), arguments.get("settings")
    settings = settings if isinstance(settings, dict) else {n: getattr(settings, n, None) for n in _CHOOSING}
    has_chosen = any(given.get(name) for given in (arguments, settings) for name in _CHOOSING)
    is_in_sweep = "WANDB_SWEEP_ID" in os.environ
    return bool(ours) and os.environ.get("WANDB_RUN_ID") == ours and not has_chosen and not is_in_sweep


def _choose(probe: Probe, arguments: dict[str, Any]) -> tuple[Path, str]:
    """Take a number. Returns the file that claims it, and the run's id."""
    traits = sorted(set(_traits({name: arguments.get(name) for name in _DESCRIBING})))
    earlier: dict[int, list[int]] = {}
    for attempt in range(1, probe.settings.number):
        earlier.update(_calls(probe.run_folder.attempt(attempt), probe.rank))
    folder = metric_files.folder(probe.folder)
    folder.mkdir(exist_ok=True)
    while True:
        number = next_number(traits, earlier, max(_calls(probe.folder, probe.rank), default=0))
        claim = folder / f"wandb-{probe.rank}-{number}.json"
        with suppress(FileExistsError), claim.open("x") as file:  # another process may be quicker
            json.dump(traits, file)
            break
    parts = [os.environ[WANDB_VARIABLE]]
    parts += [f"rank{probe.rank}"] * bool(probe.rank) + [str(number)] * (number > 1)
    if arguments.get("resume") == "never" and probe.settings.number > 1:  # a used id would be an error
        parts.append(f"attempt{probe.settings.number}")
    return claim, "-".join(parts)


def next_number(traits: list[int], earlier: dict[int, list[int]], taken: int) -> int:
    """The number of a call, when those up to `taken` have been used or skipped in this attempt."""
    left = sorted(number for number in earlier if number > taken)
    return max(left, key=lambda number: len(set(traits) & set(earlier[number])), default=taken + 1)


def _calls(attempt: AttemptFolder, rank: int) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for path in metric_files.folder(attempt).glob(f"wandb-{rank}-*.json"):
        number = int(path.stem.rpartition("-")[2])
        found[number] = []
        with suppress(OSError, ValueError):
            found[number] = json.loads(path.read_bytes())
    return found


def _traits(value: Any, key: str = "", depth: int = 6) -> Iterator[int]:
    """A checksum of each plain value in the arguments, too short to give a secret away."""
    if isinstance(value, (str, int, float)):
        yield zlib.crc32(ascii((key, value)).encode()) % 2**16
    elif depth:
        if isinstance(value, (list, tuple)):
            value = dict(enumerate(value[:100]))
        elif key == ".config" and not isinstance(value, Mapping):  # such as argparse's namespace
            value = getattr(value, "__dict__", None)
        # Only a plain dict: to look into another mapping may resolve its values, which may have effects.
        for name, item in value.items() if isinstance(value, dict) else ():
            yield from _traits(item, f"{key}.{name}", depth - 1)
