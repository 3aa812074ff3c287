"""Works out which stage and step a rank is really at, from what it holds before its first update.

These functions are pure: they compare the probe's `Observation` with the supervisor's `Inventory`.
"""

from __future__ import annotations

from typing import NamedTuple

from ..shared.paths import is_under
from .inventory import Inventory, KnownFile, KnownGeneration, KnownStage
from .journal import CONTINUED, RESUMED, UNPLACED, WEIGHTS_ONLY, Holds, Start

PROBLEMS = {
    "diverged": "the weights that it has loaded are not finite",
    "foreign": "it has loaded {path}, which someone else has written since this run did",
    "partial": "it has loaded only a part of a save that was cut short",
    "unfit": "it does not resume from {handed}",
    "skips": "it takes {handed}, which was saved in mid-epoch, for the end of that epoch",
    "shared": "a later stage has loaded {handed} too",
    "ignored": "the script has not loaded the checkpoint",
    "weights": "the script has loaded only the weights",
    "elsewhere": "the script has resumed from another checkpoint",
    "rewinds": "the script has loaded the checkpoint, but starts its schedule again",
    "idle": "the script ended without training",
    "twice": "a later stage has loaded the checkpoint too",
}
# Those that show a guess at the script's resume flag to be wrong.
GUESS_PROBLEMS = ("unfit", "skips", "shared", "ignored", "weights", "elsewhere", "rewinds", "idle", "twice")
_SCHEDULERS_OWN = (".last_epoch", "._step_count")  # these come back even if the loop begins anew


class Observation(NamedTuple):
    """What the probe sees in a rank just before a stage's first update."""

    start: Start  # filled in with what the rank knows by itself
    fingerprints: list[list[int]]  # for each optimizer: of its weights, and of its state or 0
    finite: bool
    files: dict[str, KnownFile]  # the run's checkpoint files that it has read
    is_idle: bool  # no update follows: the script has ended, or has no optimizer
    has_reloaded_handed: bool  # it has loaded the handed checkpoint into a second model too
    earlier: list[Start]  # this rank's segments so far in the attempt

    @property
    def has_state(self) -> bool:
        """Whether an optimizer's state was loaded. An empty one, as accelerate loads, does not count."""
        return self.start.restored and any(state for _, state in self.fingerprints)


def locate(seen: Observation, inventory: Inventory) -> Start:
    """Complete the rank's `Start`: its stage and step, how it began, and any reason why it must stop."""
    matches = _matches(seen, inventory)
    id_ = _generation(seen, inventory, matches)
    known = inventory.generations.get(id_ or "")
    files = {path: file.holds for path, file in seen.files.items() if file.generation == id_ and file.holds}
    stage = _stage(seen, inventory)
    numbers = [each.number for each in inventory.stages] + [each.stage for each in seen.earlier]
    start = seen.start._replace(stage=stage.number if stage else max(numbers, default=0) + 1)
    loaded = start._replace(parent=id_, path=max(files, key=lambda path: files[path].weights, default=None))
    if known and known.finished and stage and stage.number > known.stage and not seen.has_state:
        start = loaded._replace(how=CONTINUED, step=stage.step) if stage.step == known.step else start
    elif known and _goes_on(seen, known, list(files.values())):
        start = loaded._replace(how=RESUMED, stage=known.stage, step=known.step)
    elif known and known.stage == start.stage and known.step and (matches or files.keys() & start.loaded):
        start = loaded._replace(how=WEIGHTS_ONLY)
    elif stage and not known and _has_moved_on(seen, stage):
        start = start._replace(how=UNPLACED)
    elif seen.has_state and start.loaded:  # from before the run
        start = start._replace(path=start.loaded[-1])

    if not seen.finite:
        return start._replace(problem="diverged", parent=id_)
    if not known and (foreign := [path for path in start.loaded if path in inventory.foreign]):
        return start._replace(problem="foreign", path=foreign[0])
    if torn := _torn(start, seen, inventory, is_mixed=bool(matches) and not set.intersection(*matches)):
        return start._replace(problem="partial", parent=torn)
    return start._replace(problem=_fault_of_handed(start, seen, inventory))


def _matches(seen: Observation, inventory: Inventory) -> list[set[str]]:
    """For each optimizer's weights and for its state, the generations that had the same, if any did."""
    found = (
        {
            id_
            for id_, known in inventory.generations.items()
            if value in (f[part] for f in known.fingerprints)
        }
        for fingerprint in seen.fingerprints
        for part, value in enumerate(fingerprint)
        if value
    )
    return list(filter(None, found))


def _generation(seen: Observation, inventory: Inventory, matches: list[set[str]]) -> str | None:
    """The id of the generation that the rank has loaded, if it has loaded one."""
    generations = inventory.generations
    read = {file.generation for file in seen.files.values() if file.holds}
    if matches:
        pool = set.intersection(*matches) or set.union(*matches)
    else:  # a cast, or master weights that are kept elsewhere, leave only the files to go by
        is_initial = any(_has_first_weights(seen, stage) for stage in inventory.stages if not stage.step)
        pool = set() if is_initial and not seen.start.restored else read
    return max(
        (id_ for id_ in reversed(list(generations)) if id_ in pool),
        key=lambda id_: (id_ in read, not generations[id_].abandoned, id_ == inventory.expected),
        default=None,
    )


def _has_first_weights(seen: Observation, stage: KnownStage) -> bool:
    return any(seen.start.traits[2:] == traits[2:] for traits in stage.traits)


def _goes_on(seen: Observation, known: KnownGeneration, files: list[Holds]) -> bool:
    """Whether the script takes up its schedule where it was, having loaded that generation's weights."""
    if seen.has_state or (seen.start.restored and any(holds.optimizer for holds in files)):
        return True
    if seen.is_idle:
        return bool(files)
    if counters := known.counters.keys() & seen.start.integers.keys():
        return any(seen.start.integers[name] >= known.counters[name] for name in counters)
    return bool(files) and not known.finished and not any(state for _, state in known.fingerprints)


def _has_moved_on(seen: Observation, stage: KnownStage) -> bool:
    """Whether the optimizer's state or the script's counters are past the stage's beginning."""
    if seen.has_state:
        return not _has_first_weights(seen, stage)
    return any(seen.start.integers.get(name, first) > first for name, first in stage.counters.items())


def _stage(seen: Observation, inventory: Inventory) -> KnownStage | None:
    """The stage of an earlier attempt that is most like this one. A script may skip those that are done."""

    def likeness(stage: KnownStage) -> tuple[int, ...]:
        traits = [ours in (each[n] for each in stage.traits) for n, ours in enumerate(seen.start.traits)]
        shapes, settings, weights = traits or (False,) * 3
        # A script that seeds once and skips what is done gives any stage the weights of the first.
        is_telling = weights and not _has_first_weights(seen, inventory.stages[0])
        variables = len(stage.integers.items() & seen.start.integers.items())
        return shapes, settings, is_telling, weights + variables, stage.number

    passed = max((start.stage for start in seen.earlier), default=0)
    best = max((stage for stage in inventory.stages if stage.number > passed), key=likeness, default=None)
    return best if best and (len(inventory.stages) == 1 or likeness(best)[0]) else None


def _torn(start: Start, seen: Observation, inventory: Inventory, is_mixed: bool) -> str | None:
    """The id of a doubtful generation of which the rank has loaded only a part, if there is one."""
    ids = {start.parent, *(file.generation for file in seen.files.values())}
    doubtful = [id_ for id_, known in inventory.generations.items() if id_ in ids and known.doubtful]
    beside = {file.generation for file in seen.files.values() if not (file.holds and file.holds.weights)}
    lacks_state = start.how == WEIGHTS_ONLY and inventory.expected not in (None, start.parent)
    return doubtful[-1] if doubtful and (is_mixed or lacks_state or beside - {start.parent}) else None


def _fault_of_handed(start: Start, seen: Observation, inventory: Inventory) -> str | None:
    """The key in `PROBLEMS` for what went wrong with the handed checkpoint, if anything did."""
    if seen.has_reloaded_handed:
        return "shared"
    if not (inventory.handed and any(is_under(path, inventory.handed) for path in seen.files)):
        return None
    expected = inventory.generations[inventory.expected or ""]
    if start.how == RESUMED and any(earlier.parent == inventory.expected for earlier in seen.earlier):
        return "shared"
    if start.how not in (RESUMED, CONTINUED):
        return "unfit" if inventory.alternative else None
    # With no end of an epoch to go back to, the beginning is better only for a script that counts epochs.
    steps = {name: value for name, value in expected.counters.items() if value >= expected.step - 1}
    counts_steps = any(start.integers.get(name) in (value, value + 1) for name, value in steps.items())
    has_better = inventory.epoch_end or (epoch(start.integers) <= 2 and not counts_steps)
    return "skips" if has_better and skips(start, seen.files) else None


def fault_of_guess(
    start: Start, seen: Observation, inventory: Inventory, is_path: bool, may_be_done: bool
) -> str | None:
    """The key in `PROBLEMS` if a guessed option has not made the script go on where it was.

    With `is_path` it was told which checkpoint. Unless it `may_be_done`, it must go on to take a step.
    """
    known, expected = (
        inventory.generations.get(start.parent or ""),
        inventory.generations[inventory.expected or ""],
    )
    if start.how != RESUMED or not known:
        return "weights" if start.how in (WEIGHTS_ONLY, CONTINUED) else "ignored"
    if known.abandoned or known.stage != expected.stage or (is_path and known.step != expected.step):
        return "elsewhere"
    if seen.is_idle:
        return None if may_be_done else "idle"
    if skips(start, seen.files):
        return "skips"
    stage = next((each for each in inventory.stages if each.number == known.stage), None)
    return "rewinds" if stage and _is_at_beginning(start, known, stage) else None


def _is_at_beginning(start: Start, known: KnownGeneration, stage: KnownStage) -> bool:
    """Whether the script has counters, and none of its variables has moved on since the stage began."""
    names = {
        name for name in start.integers.keys() & stage.integers.keys() if not name.endswith(_SCHEDULERS_OWN)
    }
    gains = (start.integers[name] - stage.integers[name] for name in names)
    return bool(names & known.counters.keys()) and not any(0 < gain <= known.step + 1 for gain in gains)


def counter_ahead(start: Start, inventory: Inventory) -> int | None:
    """The step that the script believes itself at, if that is beyond the weights which it has loaded."""
    known = inventory.generations.get(start.parent or "")
    for name, value in known.counters.items() if known and start.how == RESUMED else ():
        if abs(value - start.step) <= 1 and start.integers.get(name, 0) > value + 2:
            return start.integers[name]
    return None


def skips(start: Start, files: dict[str, KnownFile]) -> bool:
    """Whether the script has resumed from the middle of an epoch, and goes on with the next epoch."""
    holds = files[start.path].holds if start.path in files else None
    return bool(holds and holds.epoch is not None and epoch(start.integers) == holds.epoch + 1)


def epoch(integers: dict[str, int]) -> int:
    """The script's epoch, from a variable named `epoch` as in nearly all scripts; -1 if there is none."""
    named = (value for name, value in integers.items() if name.endswith((":epoch", ":self.epoch")))
    return next((value for value in named if value < 10**9), -1)
