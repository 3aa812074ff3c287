"""The supervisor's dealings with checkpoints: before an attempt, while it runs, and after it."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from launcher.checkpoints import journal as saves
from launcher.checkpoints.catalog import Catalog, Segment
from launcher.checkpoints.inventory import Inventory
from launcher.checkpoints.model import Checkpoint
from launcher.checkpoints.restore import blame, declared, restart, torn
from launcher.checkpoints.restore.choice import EVERY, Offer, history, is_wiped
from launcher.checkpoints.restore.undo import finish, undo
from launcher.checkpoints.thinning import thin
from launcher.diagnosis.live import advice
from launcher.diagnosis.model import Diagnosis
from launcher.errors import GiveUp
from launcher.layout import write_atomically
from launcher.ledger.records import Began, Finished, Resumed
from launcher.ledger.run import Attempt
from launcher.plan import Plan
from launcher.policy.model import Decision
from launcher.supervisor.disk import fits
from launcher.supervisor.journal import Journal
from launcher.supervisor.neighbours import OWN_FOLDER, Neighbours

SHARE = 0.9  # of limits.bytes; the logs have the rest
ROUTINE = 5.0  # seconds between looks at the journals while the ranks have no news
EFFORT = 0.05  # the most of the supervisor's time that those looks may take
HINT = "If it resumes only when told to, give its arguments for that, such as resume_args='--resume {checkpoint}'"
SCRIPTS_OWN = ("user_error", "checkpoint_corrupt", "data_error", "unknown")


@dataclass
class Restart:
    checkpoint: Checkpoint | None  # the one that the script should resume from
    handed: bool  # it fills `{checkpoint}`
    moved: list[str]
    folders: list[str]  # in which files have changed


class Checkpoints:
    """Every call may be repeated after a death."""

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self.plan, self.journal = plan, journal
        self.neighbours = Neighbours(plan, journal)
        self._patterns = [os.path.realpath(pattern) for pattern in plan.recipe.checkpoints.patterns]
        self._inventory = Inventory()
        self._handed: list[Offer] = []  # what fills `{checkpoint}`, then what else could
        self._news, self._looked, self._rest = 0, 0.0, 0.0

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.plan.folder.kept.resolve())

    def prepare(self, number: int, last: Attempt | None) -> Restart:
        catalog = self.catalog
        decision = last.decision if last and last.decision else Decision("restart", "")
        finish(catalog)
        for blamed in catalog.noted(saves.Blamed) if decision.action == "previous_checkpoint" else ():
            if (generation := catalog.generations.get(blamed.generation)) and not generation.undone:
                torn.seal(
                    catalog, [v for v, _ in generation.state if not (v.ended_by or self._is_shared(v.path))]
                )
                undo(catalog, {generation: None})
        latest = next(reversed(restart.trained(catalog)), None)
        changed = torn.mend_damage(catalog, history(catalog, latest), self._is_shared) if latest else []
        if latest and not latest.left and decision.before is not None:
            changed += self._roll_back(latest, decision, last)
        ahead = self._candidates(restart.to_resume(catalog))
        first = next(ahead, [])
        self._check_loss(first[0].generation.step if first else 0, last)
        for path in changed:
            self.journal.note(
                f"someone else has written {path} since this run did, so it is left alone", True
            )

        handed = bool(first) and self._may_hand(first[0].generation.segment, say=True)
        self._handed = [o for o in first if o is first[0] or o.kind != first[0].kind] if handed else []
        # The user may change any file between two launches, and a full disk loses the records of our own.
        is_strict = last and last.launch == self.journal.run.launch and fits(self.plan.folder.path, 1)
        foreign = [path for path in changed if is_strict or self._is_shared(path)]
        self._inventory = restart.inventory(catalog, chain([first], ahead), handed, foreign)
        undone = catalog.noted(saves.Undo)
        folder = self.plan.folder.attempt(number)
        folder.path.mkdir(parents=True, exist_ok=True)
        write_atomically(folder.inventory, json.dumps(self._inventory).encode())
        catalog.open(number)
        moved = [path for record in undone for path, _ in record.aside]
        touched = {os.path.dirname(path) for record in undone for path, _ in record.aside + record.back}
        return Restart(_checkpoint(first), handed, moved, sorted(touched))

    def _roll_back(self, segment: Segment, decision: Decision, last: Attempt | None) -> list[str]:
        """To the `depth`th newest checkpoint up to step `before`; failing that, to the oldest."""
        target, depth = None, decision.depth
        for offers in self._candidates(segment, rollback=True):
            target = offers[0].generation
            depth -= target.step <= (decision.before or 0)
            if depth <= 0:
                break
        self._check_loss(target.step if target else 0, last)
        generations = history(self.catalog, segment)
        later = [generation for generation in generations if not target or generation.order > target.order]
        changed = undo(self.catalog, dict.fromkeys(later), put_back=not is_wiped(generations))
        declared.aim(self.catalog, self.plan.recipe.checkpoints, target)
        return changed

    def _check_loss(self, step: int, last: Attempt | None) -> None:
        most = self.plan.rollback.max_lost
        if most is not None and last and last.finished and last.launch == self.journal.run.launch:
            lost = (last.finished.step or 0) - (0 if last.finished.resumed is False else step)
            if lost > most:
                raise GiveUp(f"going on would lose {lost} steps, and rollback.max_lost is {most}")

    def _candidates(self, segment: Segment | None, rollback: bool = False) -> Iterator[list[Offer]]:
        if segment is None:
            return iter(())
        blamed = [
            note for notes in self.catalog.notes.values() for note in notes if isinstance(note, saves.Blamed)
        ]
        refused = {note.offer for note in blamed if note.offer and note.resume_args == self.plan.resume_args}
        handed = self._may_hand(segment) and EVERY not in refused
        return restart.candidates(
            self.catalog, segment, self._patterns, refused if handed else set(), rollback, handed
        )

    def _may_hand(self, segment: Segment, say: bool = False) -> bool:
        blamed = [
            note for notes in self.catalog.notes.values() for note in notes if isinstance(note, saves.Blamed)
        ]
        reason = None
        if any(note.offer == EVERY and note.resume_args == self.plan.resume_args for note in blamed):
            reason = (
                "every stage would load that one checkpoint. `launch -m` gives each trial a run of its own"
            )
        elif not restart.is_first_stage(self.catalog, segment):
            reason = "an earlier stage would load this one's checkpoint. `launch -m` gives each trial a run of its own"
        elif segment.attempt < self.journal.run.first_attempt:
            reason = "the checkpoint in this run_dir is another experiment's. To go on from it, name it in the command"
        if reason and say and self.plan.resume_args:
            self.journal.note(f"resume_args is left out, as {reason}", warning=True)
        return bool(self.plan.resume_args) and not reason

    def _is_shared(self, path: str) -> bool:
        return bool(self.neighbours.writers(path))

    def watch(self, news: int) -> Diagnosis | None:
        """A reason to end the attempt. `news` grows whenever a rank has begun a stage or saved."""
        now = time.monotonic()
        if now - self._looked < (self._rest if news != self._news else max(self._rest, ROUTINE)):
            return None
        self._news, fault = news, None
        with suppress(OSError):  # the look after the attempt will meet it again
            fault = self._look()
            self._thin(idle=False)
        self._looked = time.monotonic()
        self._rest = (self._looked - now) / EFFORT
        return fault and _diagnosis(fault[1])

    def _look(self) -> tuple[Segment, blame.Fault] | None:
        catalog = self.catalog
        catalog.refresh()
        segments = [each for each in restart.trained(catalog) if each.attempt == catalog.attempt]
        states = (
            version for segment in segments for each in segment.generations for version, _ in each.state
        )
        self.neighbours.claim([version.path for version in states if version.rank == 0])
        for segment in segments:
            if fault := blame.wrong_start(catalog, segment, self._inventory, next(iter(self._handed), None)):
                return segment, fault
            if objection := self.neighbours.objection(segment):
                return segment, blame.Fault(objection, is_foreign=True)
            self._announce(segment, is_first=segment is segments[0])
        return None

    def _announce(self, segment: Segment, is_first: bool) -> None:
        start, attempt = segment.start, self.journal.run.last
        expected = self._inventory.generations.get(self._inventory.expected or "")
        is_awaited = expected is not None and expected.stage == start.stage and not expected.finished
        if not attempt or 0 not in segment.starts or start.problem or start.stage in attempt.resumed:
            return
        if not (is_first or is_awaited or start.how == saves.RESUMED):
            return
        self.journal.write(Resumed(attempt.number, start.stage, start.how, start.step, start.path))
        loaded = self.catalog.generations.get(start.parent or "")
        chosen = attempt.began.checkpoint
        if loaded and start.how == saves.WEIGHTS_ONLY:
            text = f"the script has loaded only the weights of step {loaded.step:,}, and starts its schedule again"
        elif loaded and loaded.undone:
            text = f"the script has resumed from step {loaded.step:,}, which was rolled back, from a copy of its own"
        elif is_awaited and chosen and start.how == saves.FRESH and chosen.step:
            text = (
                f"the script did not load {chosen.path} (step {chosen.step:,}), and has not resumed. {HINT}"
            )
        else:
            return
        self.journal.note(text, warning=True)

    def _thin(self, idle: bool) -> None:
        thin(self.catalog, self.plan.rollback.keep, self.plan.limits.bytes * SHARE, idle)

    def review(self, began: Began, finished: Finished) -> None:
        """Mends a torn save, and fills in what the checkpoints add to the record of the attempt."""
        catalog = self.catalog
        catalog.attempt = began.number
        wrong = self._look()
        if wrong:
            finished.diagnosis = _diagnosis(wrong[1])
            undo(catalog, dict.fromkeys(wrong[0].generations))
        if not catalog.noted(saves.Reviewed):
            shutil.rmtree(catalog.kept / "scratch", ignore_errors=True)
            doubtful = torn.mend(
                catalog, (finished.step or 0) if finished.diagnosis else None, self._is_shared
            )
            declared.adopt(catalog, self._patterns, finished.step or 0)
            catalog.record(saves.Reviewed(doubtful, [wrong[0].id] if wrong else []))
        segments = [each for each in restart.trained(catalog) if each.attempt == began.number]
        fault = wrong[1] if wrong else self._blame_failure(finished, has_trained=bool(segments))
        if fault:
            catalog.record(
                saves.Blamed(fault.generation and fault.generation.id, fault.offer, self.plan.resume_args)
            )
        elif finished.diagnosis and finished.diagnosis.cls == "checkpoint_corrupt":
            finished.unavailable["previous_checkpoint"] = "no checkpoint of this run is at fault"
        self._thin(idle=True)

        finished.checkpoint = _checkpoint(next(self._candidates(restart.to_resume(catalog)), []))
        if segments:
            start = segments[-1].start
            finished.stage, finished.further = start.stage, restart.is_further(catalog, segments[-1])
            finished.origin = start.step
            if start.problem == "diverged" and start.parent not in catalog.generations:
                finished.unavailable["rollback"] = (
                    "the script loads diverged weights that this run was not seen to save"
                )
            expected = self._inventory.generations.get(self._inventory.expected or "")
            if (
                began.checkpoint
                and expected
                and (own := [s for s in segments if s.start.stage == expected.stage])
            ):
                finished.resumed = (
                    own[0].start.how not in (saves.FRESH, saves.WEIGHTS_ONLY) or not expected.step
                )

    def _blame_failure(self, finished: Finished, has_trained: bool) -> blame.Fault | None:
        diagnosis, catalog = finished.diagnosis, self.catalog
        if diagnosis is None or diagnosis.cls not in SCRIPTS_OWN:
            return None
        failed = [record.path for record in catalog.noted(saves.Read) if record.failed]
        named = diagnosis.path and os.path.realpath(os.path.join(self.plan.cwd, diagnosis.path))
        unreadable = next(reversed(failed), named) if diagnosis.cls == "checkpoint_corrupt" else None
        if unreadable and not catalog.versions.get(unreadable):
            # Before any training it may be pretrained weights, or another run's checkpoint.
            cls = "data_error" if restart.trained(catalog) else diagnosis.cls
            summary = f"Cannot read {unreadable}: {diagnosis.summary}"
            finished.diagnosis = replace(
                diagnosis, cls=cls, summary=summary, path=unreadable, advice=advice(cls)
            )
            return None
        if has_trained and not unreadable:
            return None
        error = "\n".join([diagnosis.summary, *(line.text for line in diagnosis.evidence)])
        fault = blame.failed_load(catalog, error, unreadable, [] if has_trained else self._handed)
        if fault and fault.generation and any(map(self._is_shared, fault.generation.versions)):
            return None
        if fault:
            summary, cls = f"{fault.summary} {diagnosis.summary}", "checkpoint_corrupt"
            finished.diagnosis = replace(diagnosis, cls=cls, summary=summary, advice=advice(cls))
        return fault

    def free_space(self) -> None:
        """Drop the spare copies, but for those of the newest healthy generation."""
        thin(self.catalog, 0, 0, idle=True)


def _checkpoint(offers: list[Offer]) -> Checkpoint | None:
    if not offers:
        return None
    generation = offers[0].generation
    return Checkpoint(generation.id, generation.step, offers[0].path, generation.time)


def _diagnosis(fault: blame.Fault) -> Diagnosis:
    if fault.is_foreign:
        return Diagnosis(
            "user_error", fault.summary, advice=f"Two trainings share a checkpoint. {OWN_FOLDER}"
        )
    return Diagnosis("checkpoint_corrupt", fault.summary, advice=advice("checkpoint_corrupt"))
