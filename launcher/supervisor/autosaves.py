"""The supervisor's work on the files of autosaves: which to land on, and which to delete."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from launcher.checkpoints import journal
from launcher.checkpoints.autosaves import Name, Orders, Receipt, Target
from launcher.checkpoints.catalog import Catalog
from launcher.checkpoints.restore import restart
from launcher.checkpoints.restore.choice import history, is_wiped
from launcher.checkpoints.thinning import spare_bytes, survivors
from launcher.command import switches
from launcher.policy.remedies import CATALOGUE
from launcher.run import quota
from launcher.run.plan import Plan
from launcher.run.records import Began, Finished
from launcher.run.replay import Attempt, Run
from launcher.shared.fileio import write_atomically
from launcher.util.disk import size_of_tree

DEEPER_STEPS, DEEPER_SHARE = 100, 0.1  # each further `depth` of a rollback goes back by the larger of these
UNDER_WAY = 4  # incomplete autosaves that the slower ranks may still be writing
MOST_REFUSALS = 2  # in a row; then the script is taken to be one that cannot be fast-forwarded


@dataclass(frozen=True)
class Stored:
    """A complete autosave."""

    name: Name
    earliest: int
    size: int


class Autosaves:
    """The folder `autosaves` of one run. It is the only state, so a new supervisor can carry on."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.root = plan, plan.folder.autosaves
        self._known: dict[Name, Stored] = {}

    def _names(self) -> list[Name]:
        return sorted(filter(None, (Name.parse(path.name) for path in self.root.glob("stage-*"))))

    def complete(self, stage: int | None = None) -> list[Stored]:
        """By stage, and then by step."""
        found = {name: self._known.get(name) or self._read(name) for name in self._names()}
        self._known = {name: stored for name, stored in found.items() if stored}
        return [stored for stored in self._known.values() if stage in (None, stored.name.stage)]

    def _read(self, name: Name) -> Stored | None:
        with suppress(OSError, ValueError, TypeError):
            world = Receipt.read(name.receipt(self.root, 0)).world
            receipts = [Receipt.read(name.receipt(self.root, rank)) for rank in reversed(range(world))]
            return Stored(name, max(each.earliest for each in receipts), sum(each.size for each in receipts))
        return None

    def newest_step(self, stage: int | None, start: int) -> int:
        """The step of the stage's newest autosave that a script can reach from `start`, or 0."""
        steps = (each.name.step for each in self.complete(stage) if stage and each.earliest <= start)
        return max(steps, default=0)

    def step_after(self, finished: Finished) -> int:
        """`newest_step` for a plain restart after this attempt."""
        own = finished.checkpoint.step if finished.checkpoint and finished.resumed is not False else 0
        return self.newest_step(finished.stage, own)

    @property
    def size(self) -> int:
        return size_of_tree(self.root / "tapes") + sum(each.size for each in self.complete())

    def discard(self, is_doomed: Callable[[Name], bool]) -> None:
        for name in filter(is_doomed, self._names()):
            with suppress(OSError):  # first, so that no half of an autosave looks complete
                name.receipt(self.root, 0).unlink()
            shutil.rmtree(name.folder(self.root), ignore_errors=True)

    def remove_all(self) -> None:
        self.discard(lambda _: True)
        shutil.rmtree(self.root, ignore_errors=True)

    def go_back(self, run: Run) -> None:
        """Discard the autosaves of another experiment, and those that a rollback leaves behind."""
        self.discard(lambda name: name.attempt < run.first_attempt)
        decision, stage = run.last and run.last.decision, last_stage(run)
        limit = run.rewind
        if limit is None and decision and decision.before is not None:
            deeper = (decision.depth - 1) * max(DEEPER_STEPS, round(DEEPER_SHARE * decision.before))
            limit = decision.before - deeper
        if limit is not None:
            self.discard(lambda name: (name.stage, name.step) > (stage or 0, limit))

    def match_files(self, catalog: Catalog) -> None:
        """Discard the autosaves whose script believes that it has saved a checkpoint which is gone."""
        undone = [
            (attempt, generation)
            for attempt, notes in catalog.notes.items()
            for note in notes
            if isinstance(note, journal.Undo)
            for generation in map(catalog.generations.get, note.paths)
            if generation and generation.fingerprints and not generation.segment.void
        ]
        self.discard(
            lambda name: any(
                each.segment.attempt <= name.attempt <= attempt
                and each.segment.start.stage == name.stage
                and each.step <= name.step
                for attempt, each in undone
            )
        )
        segment = restart.to_resume(catalog)
        if segment and is_wiped(history(catalog, segment)):  # the user wants to start over
            self.discard(lambda _: True)

    def write_orders(self, run: Run, began: Began, catalog: Catalog) -> None:
        """Tell the ranks of the attempt that is about to start whether to autosave, and where to land."""
        if self.plan.autosave.every == "never" or is_given_up(run):
            return self.remove_all()
        self.thin(None)
        attempts = [segment.attempt for segment in restart.trained(catalog)]
        is_only_stage = len(attempts) == len(set(attempts))
        newest = {(each.name.stage, each.earliest): each for each in self.complete()}
        targets = [
            self._target(each, run.attempts[each.name.attempt - 1], began, is_only_stage)
            for each in sorted(newest.values(), key=lambda each: each.name, reverse=True)
            if self._has_same_batches(run.attempts[each.name.attempt - 1].began, began)
        ]
        orders = Orders(quota.checkpoint_bytes(self.plan), self.plan.autosave.steps or 0, targets)
        write_atomically(self.plan.folder.attempt(began.number).autosave_orders, json.dumps(orders).encode())

    def _has_same_batches(self, then: Began, now: Began) -> bool:
        """A landing would put back the micro-batch that the probe has changed, and no counter would match."""
        old, new = (began.remedies.get("micro_batch") for began in (then, now))
        return old == new or "micro_batch" in self.plan.recipe.remedies

    def _target(self, stored: Stored, then: Attempt, now: Began, is_only_stage: bool) -> Target:
        old, new = (began.remedies_in(stored.name.stage) for began in (then.began, now))
        changed = {name: value for name, value in (old | new).items() if old.get(name) != new.get(name)}
        has_new_flags = any(switches.find(self.plan, name, value) for name, value in changed.items())
        numerical = [name for name in changed if CATALOGUE[name].numerics]
        same_command = (then.began.code, then.began.command) == (now.code, now.command) and not has_new_flags
        return Target(stored.name, stored.earliest, numerical, same_command, is_only_stage)

    def thin(self, running: int | None, keep: int | None = None) -> None:
        """Delete what exceeds `keep` or the run's bytes. The attempt `running` may be writing more."""
        listed, complete, wanted = self._names(), self.complete(), set[Name]()
        # An attempt that has come to a step by itself has left behind the autosaves from there on.
        names = [each.name for each in complete]
        complete = [each for each in complete if not any(_overtakes(name, each.name) for name in names)]
        largest = max((each.size for each in complete), default=0)
        cap = quota.checkpoint_bytes(self.plan) - spare_bytes(self.plan.folder.kept) - largest
        for place, stage in enumerate(sorted({each.name.stage for each in complete}, reverse=True)):
            own = [each for each in complete if each.name.stage == stage]
            most = 1 if place else max(1, self.plan.rollback.keep if keep is None else keep)
            kept = [own[i] for i in survivors([e.name.step for e in own], [e.size for e in own], most, cap)]
            cap -= sum(each.size for each in kept)
            wanted.update(each.name for each in kept if not place or cap >= 0)
        latest = max((name for name in names if name.attempt == running), default=Name(0, 0, 0))
        unfinished = {name for name in listed if name > latest and name.attempt == running}
        doomed = set(listed) - wanted - set(sorted(unfinished)[-UNDER_WAY:])
        self.discard(doomed.__contains__)
        if running is None:
            self._drop_tapes(wanted)

    def _drop_tapes(self, wanted: set[Name]) -> None:
        needed = {name.tape(self.root, 0).stem for name in wanted}
        for path in self.root.glob("tapes/*"):
            if path.stem not in needed:
                path.unlink(missing_ok=True)


def _overtakes(later: Name, earlier: Name) -> bool:
    return later.stage == earlier.stage and later.attempt > earlier.attempt and later.step <= earlier.step


def last_stage(run: Run) -> int | None:
    ends = (attempt.finished for attempt in reversed(run.experiment))
    return next((finished.stage for finished in ends if finished and finished.stage), None)


def is_given_up(run: Run) -> bool:
    """Whether the script has failed its last landings, so that each further one would only cost time."""
    forwarded = (each for each in run.experiment if each.launch == run.launch and each.fast_forwards)
    tried = [each for each in forwarded if each.is_refused or each.landed]
    return len(tried) >= MOST_REFUSALS and all(each.is_refused for each in tried[-MOST_REFUSALS:])
