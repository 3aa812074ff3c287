"""From what a rank has before its first update to where it really stands. Pure."""

from __future__ import annotations

from typing import NamedTuple

from . import journal
from .files import is_under
from .inventory import Inventory, Known, KnownFile, KnownStage
from .journal import Start

PROBLEMS = {
    "diverged": "the weights that it has loaded are not finite",
    "foreign": "it has loaded {path}, which someone else has written since",
    "partial": "it has loaded only a part of a save that was cut short",
    "unfit": "it does not resume from {handed}",
    "skips": "it takes {handed}, which was saved in mid-epoch, for the end of that epoch",
    "shared": "a later stage has loaded {handed} too",
}


class Seen(NamedTuple):
    fingerprints: list[list[int]]  # of each optimizer: its weights, and its state or 0
    traits: list[int]
    integers: dict[str, int]
    finite: bool
    restored: bool  # an optimizer's state was loaded
    files: dict[str, KnownFile]  # those of the run's that it has read
    loaded: list[str]  # whatever it read last before it loaded weights
    is_idle: bool  # no update follows: the script has ended, or has no optimizer
    takers: int  # how often it has built an optimizer and then loaded the handed checkpoint
    earlier: list[Start]  # this rank's segments so far in the attempt


def locate(segment: str, seen: Seen, inventory: Inventory) -> Start:
    id_, mixed = _generation(seen, inventory)
    known = inventory.generations.get(id_ or "")
    files = {path: file for path, file in seen.files.items() if file.generation == id_ and file.holds}
    path = max(files, key=lambda path: (files[path].holds or journal.Holds()).weights, default=None)
    stage = _stage(seen, inventory)
    number = (
        stage.number
        if stage
        else 1 + max((0, *(s.number for s in inventory.stages), *(s.stage for s in seen.earlier)))
    )
    start = Start(segment, number, traits=seen.traits, integers=seen.integers)
    start = start._replace(restored=seen.restored, loaded=seen.loaded)
    if known and _goes_on(seen, known, files):
        start = start._replace(stage=known.stage, step=known.step, how=journal.RESUMED, parent=id_, path=path)
    elif known and known.finished and stage and stage.step == known.step:
        start = start._replace(step=stage.step, how=journal.CONTINUED, parent=id_, path=path)
    elif known and known.stage == number and known.step and seen.loaded:
        start = start._replace(how=journal.WEIGHTS_ONLY, parent=id_, path=path)
    elif stage and not known and _has_moved_on(seen, stage):
        start = start._replace(how=journal.UNPLACED)

    if inventory.stages and not seen.finite:
        return start._replace(problem="diverged", parent=id_)
    if not known and (foreign := [path for path in seen.loaded if path in inventory.foreign]):
        return start._replace(problem="foreign", path=foreign[0])
    if torn := _torn(start, seen, inventory, mixed):
        return start._replace(problem="partial", parent=torn)
    return start._replace(problem=_fault_of_handed(start, seen, inventory))


def _generation(seen: Seen, inventory: Inventory) -> tuple[str | None, bool]:
    """The one that it has loaded, and whether its parts come from several."""
    generations = inventory.generations
    read = {file.generation for file in seen.files.values() if file.holds} & generations.keys()
    matches = [
        found
        for fingerprint in seen.fingerprints
        for part, value in enumerate(fingerprint)
        if value
        and (
            found := {id_ for id_, g in generations.items() if any(f[part] == value for f in g.fingerprints)}
        )
    ]
    common = set.intersection(*matches) if matches else set()
    # A cast, or master weights that are kept elsewhere, leave only the files to go by.
    is_initial = seen.traits and any(
        seen.traits[2:] == traits[2:] for stage in inventory.stages for traits in stage.traits
    )
    pool = common or set().union(*matches) or (set() if is_initial and not seen.restored else read)
    best = max(
        (id_ for id_ in reversed(list(generations)) if id_ in pool),
        key=lambda id_: (id_ in read, not generations[id_].abandoned, id_ == inventory.expected),
        default=None,
    )
    return best, bool(matches) and not common


def _goes_on(seen: Seen, known: Known, files: dict[str, KnownFile]) -> bool:
    """Whether the script takes up its schedule where it was, having loaded that generation's weights."""
    # accelerate loads an optimizer's own empty state back into it, so the call alone shows nothing.
    has_read_one = any(file.holds and file.holds.optimizer for file in files.values())
    if seen.restored and (has_read_one or any(state for _, state in seen.fingerprints)):
        return True
    if seen.is_idle:
        return bool(files)
    if counters := known.counters.keys() & seen.integers.keys():
        return any(seen.integers[name] >= known.counters[name] for name in counters)
    return bool(files) and not known.finished and not any(state for _, state in known.fingerprints)


def _has_moved_on(seen: Seen, stage: KnownStage) -> bool:
    if seen.restored and any(state for _, state in seen.fingerprints):
        return all(seen.traits[2:] != traits[2:] for traits in stage.traits)
    return any(seen.integers.get(name, first) > first for name, first in stage.counters.items())


def _stage(seen: Seen, inventory: Inventory) -> KnownStage | None:
    """The stage of an earlier attempt that is most like this one. A script may skip those that are done."""
    ahead = [stage for stage in inventory.stages if all(stage.number > start.stage for start in seen.earlier)]

    def likeness(stage: KnownStage) -> tuple[int, ...]:
        traits = [
            any(ours == theirs[n] for theirs in stage.traits if theirs) for n, ours in enumerate(seen.traits)
        ]
        return (*traits, len(stage.integers.items() & seen.integers.items()), stage.number)

    best = max(ahead, key=likeness, default=None)
    return best if best and (len(inventory.stages) == 1 or likeness(best)[0]) else None


def _torn(start: Start, seen: Seen, inventory: Inventory, mixed: bool) -> str | None:
    """A doubtful generation, of which it has something but not all."""
    ids = {start.parent, *(file.generation for file in seen.files.values())}
    doubtful = [id_ for id_, known in inventory.generations.items() if id_ in ids and known.doubtful]
    beside = {f.generation for f in seen.files.values() if not (f.holds and f.holds.weights)}
    lacks_state = start.how == journal.WEIGHTS_ONLY and inventory.expected not in (None, start.parent)
    return doubtful[-1] if doubtful and (mixed or lacks_state or beside - {start.parent}) else None


def _fault_of_handed(start: Start, seen: Seen, inventory: Inventory) -> str | None:
    handed = [
        file for path, file in seen.files.items() if inventory.handed and is_under(path, inventory.handed)
    ]
    if not handed:
        return None
    optimizers = len(inventory.generations[inventory.expected or ""].fingerprints)
    if seen.takers > max(1, optimizers) or any(each.parent == inventory.expected for each in seen.earlier):
        return "shared"
    if start.how not in (journal.RESUMED, journal.CONTINUED):
        return "unfit" if inventory.alternative else None
    if not skips(start, seen.files):
        return None
    known = inventory.generations[start.parent or ""]
    # With no end of an epoch to go back to, the beginning is better only for a script that counts epochs.
    counts_steps = any(
        0 <= seen.integers.get(name, -1) - value <= 1
        for name, value in known.counters.items()
        if value >= known.step - 1
    )
    return "skips" if inventory.epoch_end or (epoch(seen.integers) <= 2 and not counts_steps) else None


def skips(start: Start, files: dict[str, KnownFile]) -> bool:
    """Whether it has resumed from the midst of an epoch, and goes on with the next."""
    holds = files[start.path].holds if start.path in files else None
    return bool(holds and holds.epoch is not None and epoch(start.integers) == holds.epoch + 1)


def epoch(integers: dict[str, int]) -> int:
    """The script's own count, by the name that nearly all give it; -1 if there is none."""
    return next((value for name, value in integers.items() if name.endswith(".epoch")), -1)
