"""The supervisor's work on checkpoints: before an attempt, while it runs, and after it."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from launcher.checkpoints import journal as saves
from launcher.checkpoints import verify
from launcher.checkpoints.catalog import Catalog, Segment
from launcher.checkpoints.inventory import Inventory
from launcher.checkpoints.ownership import is_own_checkpoint
from launcher.checkpoints.restore import blame, declared, restart, torn
from launcher.checkpoints.restore.choice import EVERY, Offer, history, is_wiped, library_path, members
from launcher.checkpoints.restore.undo import finish, undo
from launcher.checkpoints.schema import Checkpoint
from launcher.checkpoints.thinning import thin
from launcher.diagnosis.live import advice
from launcher.diagnosis.result import Diagnosis
from launcher.policy.resume_flags import Guess
from launcher.policy.rules import Decision
from launcher.run import left_out, quota
from launcher.run.plan import Plan
from launcher.run.records import Began, Finished, Resumed
from launcher.run.replay import Attempt
from launcher.shared import omissions
from launcher.shared.fileio import write_atomically
from launcher.supervisor.autosaves import Autosaves, last_stage
from launcher.supervisor.other_runs import OWN_FOLDER, OtherRuns
from launcher.supervisor.resume_guess import ResumeGuesser
from launcher.supervisor.run_log import RunLog
from launcher.util.disk import has_room
from launcher.util.errors import GiveUp

ROUTINE = 5.0  # seconds between looks at the journals while no rank saves
EFFORT = 0.05  # the most of the supervisor's time that those looks may take
SCRIPTS_OWN = ("user_error", "checkpoint_corrupt", "data_error", "unknown")
HINT = " If it resumes only when told to, say how: resume_args='--resume {checkpoint}'"
TRIALS = "`launch -m` gives each trial a run of its own"


@dataclass
class Restart:
    """Where the next attempt starts from, and what was moved for that."""

    checkpoint: Checkpoint | None  # the one that the script should resume from
    handed: bool  # it fills `{checkpoint}`
    moved: list[str]
    folders: list[str]  # in which files have changed
    guess: Guess | None = None  # how the probe tells the script to resume, where the user has not said
    prefers_autosave: bool = False


class Checkpoints:
    """Applies decisions to the checkpoint store. A supervisor may die in any call, and the next repeat it."""

    def __init__(self, plan: Plan, log: RunLog) -> None:
        self.plan, self.log = plan, log
        self.other_runs = OtherRuns(plan, log)
        self.autosaves = Autosaves(plan)
        self.guesser = ResumeGuesser(plan, log)
        self._patterns = _patterns(plan)
        self._inventory = Inventory()
        self._handed: list[Offer] = []  # what fills `{checkpoint}`, then what else could
        self._events_seen, self._looked, self._rest = 0, 0.0, 0.0

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.plan.folder.kept.resolve())

    def prepare(self, number: int, last: Attempt | None) -> Restart:
        """Move what the last decision asks for, and tell the ranks of attempt `number` what there is."""
        self.autosaves.go_back(self.log.run)
        changed = self._restore(last)
        if last and last.diagnosis and last.diagnosis.path and "race" in last.diagnosis.facts:
            # It may have gone aside with a torn save, and a retry can pass only if it is there.
            os.makedirs(last.diagnosis.path, exist_ok=True)
        self.autosaves.match_files(self.catalog)
        for path in changed:
            self.log.note(f"someone else has written {path} since this run did: it is left alone", True)
        segment = restart.to_resume(self.catalog)
        ahead = self._candidates(segment)
        first = next(ahead, [])
        self._check_loss(first[0].generation.step if first else 0, last)
        obstacle = self._obstacle(first[0].generation.segment) if first and self.plan.tells_to_resume else ""
        if obstacle:
            omitted = "resume_args" if self.plan.resume_args else "{checkpoint}"
            self.log.note(f"{omitted} is left out, as {obstacle}", warning=True)
        handed = obstacle is None
        is_named = handed and self.plan.names_checkpoint
        self._handed = [
            each for each in first if is_named and (each is first[0] or each.kind != first[0].kind)
        ]
        # The user may change any file between two launches, and a full disk loses the records of our own.
        is_strict = last and last.launch == self.log.run.launch and has_room(self.plan.folder.path, 1)
        foreign = [path for path in changed if is_strict or self.other_runs.writers(path)]
        folder, undone = self.plan.folder.attempt(number), self.catalog.noted(saves.Undo)
        folder.path.mkdir(parents=True, exist_ok=True)
        guess, prefers_autosave = None, self._prefers_autosave(first)
        with self.log.warn_on_error("guessing how the script resumes"):
            guess = self.guesser.prepare(number, self.catalog, segment, [] if prefers_autosave else first)
        is_named |= bool(guess and guess.is_path and not guess.is_method)
        self._inventory = restart.inventory(self.catalog, first, ahead, is_named, foreign)
        write_atomically(folder.inventory, json.dumps(self._inventory).encode())
        omissions.write(folder.path, *left_out.counted(self.log.run))
        self.catalog.open(number)
        if last and has_room(self.plan.folder.path):  # the journals may have drawn on it
            self.log.ledger.reserve()
        moved = [path for record in undone for path, _ in record.aside]
        touched = {os.path.dirname(path) for record in undone for path, _ in record.aside + record.back}
        return Restart(_checkpoint(first), handed, moved, sorted(touched), guess, prefers_autosave)

    def _prefers_autosave(self, offers: list[Offer]) -> bool:
        """Whether to make no guess, as no autosave follows the checkpoint and one meets the user's interval.

        A script's own resume is seldom exact, and a landing is.
        """
        step, is_given = offers[0].generation.step if offers else 0, self.plan.autosave.every != "auto"
        is_behind = 0 < self._autosaved(0) == self._autosaved(step) <= step
        has_failed = any(each.began.prefers_autosave and each.is_refused for each in self.log.run.experiment)
        return (
            is_given and is_behind and not (has_failed or self.plan.tells_to_resume or self.plan.recipe.name)
        )

    def _autosaved(self, start: int) -> int:
        return self.autosaves.newest_step(last_stage(self.log.run), start)

    def _restore(self, last: Attempt | None) -> list[str]:
        """Mend torn saves and carry out a rollback. Returns the files that someone else has written since."""
        catalog, is_shared = self.catalog, self.other_runs.writers
        decision = last.decision if last and last.decision else Decision("restart", "")
        # A checkpoint from within a climb may still recover, but not one from after a collapse.
        is_strict = bool(last and last.finished and last.finished.collapse_onset is not None)
        finish(catalog)
        if (rewind := self.log.run.rewind) is not None:
            decision, is_strict = Decision("rollback", "", before=rewind), True
            self.reopen()
        for blamed in catalog.noted(saves.Blamed) if decision.action == "previous_checkpoint" else ():
            if (generation := catalog.generations.get(blamed.generation)) and not generation.undone:
                torn.seal(catalog, members(generation))
                undo(catalog, {generation: None})
        segment = next(reversed(restart.trained(catalog)), None)
        changed = torn.mend_damage(catalog, history(catalog, segment), is_shared) if segment else []
        if segment is None or segment.left or decision.before is None:
            return changed
        # To the `depth`th newest checkpoint up to step `before`; failing that, to the oldest or the start.
        target, depth = None, decision.depth
        for offers in self._candidates(segment, rollback=True):
            target = offers[0].generation
            if (depth := depth - (target.step <= decision.before)) <= 0:
                break
        if (is_strict or self._autosaved(0)) and target and target.step > decision.before:
            target = None
        self._check_loss(target.step if target else 0, last)
        generations = history(catalog, segment)
        later = [generation for generation in generations if not target or generation.order > target.order]
        changed += undo(catalog, dict.fromkeys(later), put_back=not is_wiped(generations))
        declared.aim(catalog, self.plan.recipe.checkpoints, target)
        return changed

    def reopen(self) -> None:
        """Mark the last stage as unfinished although the script has ended, so that it can be rolled back."""
        for segment in restart.trained(self.catalog)[-1:]:
            self.catalog.record(saves.Went(segment.id, segment.counters))

    def _check_loss(self, step: int, last: Attempt | None) -> None:
        most = self.plan.rollback.max_lost
        if most is not None and last and last.finished and last.launch == self.log.run.launch:
            step = 0 if last.finished.resumed is False else step
            lost = (last.finished.step or 0) - max(step, self._autosaved(step))
            if lost > most:
                raise GiveUp(f"going on would lose {lost} steps, and rollback.max_lost is {most}")

    def _refused(self) -> set[str]:
        """The kinds of path that the script has failed to resume from."""
        blamed = (
            note for notes in self.catalog.notes.values() for note in notes if type(note) is saves.Blamed
        )
        return {note.offer for note in blamed if note.offer and note.resume_args == self.plan.resume_args}

    def _obstacle(self, segment: Segment) -> str | None:
        """Why `resume_args` must not hand the script this segment's checkpoint, if they must not."""
        is_first = EVERY not in self._refused() and restart.is_first_stage(self.catalog, segment)
        if self.plan.names_checkpoint and not is_first:
            return f"another stage would load this one's checkpoint. {TRIALS}"
        if segment.attempt < self.log.run.first_attempt:
            return (
                "this run_dir's checkpoint is another experiment's. To go on from it, name it in the command"
            )
        return None

    def _candidates(self, segment: Segment | None, rollback: bool = False) -> Iterator[list[Offer]]:
        if segment:
            refused = self._refused() if self.plan.names_checkpoint and not self._obstacle(segment) else None
            refused = self.guesser.refused() or refused
            yield from restart.candidates(self.catalog, segment, self._patterns, refused, rollback)

    def watch(self, checkpoint_events: int) -> Diagnosis | None:
        """Verify the running attempt's start, and thin the spare copies. Returns a reason to end it.

        `checkpoint_events` grows whenever a rank has begun a stage or saved.
        """
        now = time.monotonic()
        if now - self._looked < max(self._rest, ROUTINE * (checkpoint_events == self._events_seen)):
            return None
        self._events_seen, fault = checkpoint_events, None
        with suppress(OSError):  # the look after the attempt will meet it again
            fault = self._look()
            self._thin(idle=False)
        self._looked = time.monotonic()
        self._rest = (self._looked - now) / EFFORT
        return _diagnosis(fault) if fault else None

    def _segments(self) -> list[Segment]:
        return [each for each in restart.trained(self.catalog) if each.attempt == self.catalog.attempt]

    def _look(self) -> blame.Fault | None:
        self.catalog.refresh()
        segments = sorted(self._segments(), key=lambda segment: segment.place)
        states = (
            version for segment in segments for each in segment.generations for version, _ in each.state
        )
        self.other_runs.claim([version.path for version in states if version.rank == 0])
        for segment in segments:
            if fault := blame.wrong_start(self.catalog, segment, self._inventory, self._handed):
                return fault
            if segment in segments[-4:] and (reason_to_stop := self.other_runs.reason_to_stop(segment)):
                return blame.Fault(reason_to_stop, segment=segment, is_foreign=True)
            self._announce(segment, is_first=segment is segments[0])
        return None

    def _is_awaited(self, segment: Segment) -> bool:
        """Whether the segment belongs to the stage that had a checkpoint to resume from."""
        expected = self._inventory.generations.get(self._inventory.expected or "")
        return bool(expected and expected.step and expected.stage == segment.start.stage)

    def _announce(self, segment: Segment, is_first: bool) -> None:
        """Record the step that the trainer really started from, and warn if it did not resume properly."""
        start, attempt, is_awaited = segment.start, self.log.run.last, self._is_awaited(segment)
        if not attempt or 0 not in segment.starts or start.problem or start.stage in attempt.resumed:
            return
        if start.provisional or not (is_first or is_awaited or start.how == saves.RESUMED):
            return
        loaded, chosen = self.catalog.generations.get(start.parent or ""), attempt.began.checkpoint
        path = library_path(loaded, start.path) if loaded else start.path
        self.log.write(Resumed(attempt.number, start.stage, start.how, start.step, path))
        if start.how == saves.RESUMED:
            self.guesser.announce(self.catalog)
        has_same_units = "micro_batch" not in attempt.began.remedies  # which makes more batches of a step
        if loaded and start.how == saves.WEIGHTS_ONLY:
            text = f"has loaded only the weights of step {loaded.step:,}, and starts its schedule again"
        elif loaded and loaded.undone:
            text = f"has resumed from a copy of step {loaded.step:,}, which was rolled back"
        elif believed := has_same_units and verify.counter_ahead(start, self._inventory):
            text = f"counts on from step {believed:,}, though its weights are those of step {start.step:,}"
        elif chosen and is_awaited and start.how == saves.FRESH and not self._autosaved(0):
            hint = "" if self.plan.tells_to_resume else HINT
            self.log.note(f"the script did not load {chosen.path}, and has not resumed.{hint}", True)
            return
        else:
            return
        self.log.doubt(f"In attempt {attempt.number} the script {text}.")

    def _thin(self, idle: bool) -> None:
        onset = self.log.run.collapse.onset if self.log.run.collapse else None
        cap = quota.checkpoint_bytes(self.plan) - self.autosaves.size
        thin(self.catalog, self.plan.rollback.keep, cap, idle, onset)

    def review(self, began: Began, finished: Finished) -> None:
        """Mend a torn save, and fill in what the checkpoints add to the record of the attempt."""
        catalog, reached = self.catalog, finished.step or 0
        catalog.attempt = began.number
        self._inventory = Inventory.read(self.plan.folder.attempt(began.number).inventory)
        fault = self._look()
        is_reviewed = catalog.noted(saves.Reviewed)
        self._note_refusal(finished)
        if is_guess_wrong := self.guesser.review(catalog, finished, fault):
            fault = None
        if fault and fault.segment:
            finished.diagnosis = _diagnosis(fault)
            undo(catalog, dict.fromkeys(fault.segment.generations))
        if not is_reviewed:
            shutil.rmtree(catalog.kept / saves.SCRATCH, ignore_errors=True)
            doubtful = torn.undo_torn_saves(
                catalog, reached if finished.diagnosis else None, self.other_runs.writers
            )
            declared.adopt(catalog, self._patterns, reached, self.log.run.first_attempt)
            catalog.record(saves.Reviewed(doubtful, fault.segment.id if fault and fault.segment else None))
        if not is_guess_wrong and (fault := fault or self._blame_error(finished)):
            culprit = fault.generation.id if fault.generation else None
            catalog.record(saves.Blamed(culprit, fault.offer, self.plan.resume_args))
        elif finished.diagnosis and finished.diagnosis.cls == "checkpoint_corrupt":
            finished.unavailable["previous_checkpoint"] = "no checkpoint of this run is at fault"
        self._thin(idle=True)

        finished.checkpoint = self.newest()
        for segment in self._segments()[-1:]:
            finished.stage, finished.origin = segment.start.stage, segment.start.step
            finished.further = restart.is_further(catalog, segment)
            if segment.start.problem == "diverged" and not segment.parent:
                finished.unavailable["rollback"] = (
                    "it loads diverged weights that this run was not seen to save"
                )
        for segment in [each for each in self._segments() if self._is_awaited(each)][:1]:
            finished.resumed = segment.start.how not in (saves.FRESH, saves.WEIGHTS_ONLY)

    def newest(self) -> Checkpoint | None:
        """The checkpoint that a plain restart would resume from."""
        self.catalog.refresh()
        return _checkpoint(next(self._candidates(restart.to_resume(self.catalog)), []))

    def _note_refusal(self, finished: Finished) -> None:
        """Add the fact `own_checkpoint` if the attempt ended on `weights_only` refusing one."""
        diagnosis = finished.diagnosis
        failed = [record.path for record in self.catalog.noted(saves.Read) if record.failed]
        if diagnosis and "load_refused" in diagnosis.facts and failed:
            diagnosis.path = failed[-1]
            if is_own_checkpoint(self.catalog, failed[-1]):
                diagnosis.facts = sorted({*diagnosis.facts, "own_checkpoint"})
                # The journal shows that the probe was there, even if it has sent no event.
                finished.unavailable.pop("trust_own_checkpoints", None)

    def _blame_error(self, finished: Finished) -> blame.Fault | None:
        """Find out whether a checkpoint caused the failure. A bad sample can raise the very same error."""
        diagnosis, catalog = finished.diagnosis, self.catalog
        if diagnosis is None or diagnosis.cls not in SCRIPTS_OWN or self.guesser.has_other_cure(diagnosis):
            return None
        failed = [record.path for record in catalog.noted(saves.Read) if record.failed]
        named = diagnosis.path and os.path.realpath(os.path.join(self.plan.cwd, diagnosis.path))
        unreadable = next(reversed(failed), named) if diagnosis.cls == "checkpoint_corrupt" else None
        error = "\n".join([diagnosis.summary, *(line.text for line in diagnosis.evidence)])
        has_trained = finished.step is not None
        fault = None
        own = [
            version
            for version in catalog.versions.get(unreadable or "", ())
            if version.holds or not has_trained
        ]
        if unreadable and not own:
            # Before any training it may be pretrained weights, or another run's checkpoint.
            cls, lead = (
                "data_error" if restart.trained(catalog) else diagnosis.cls,
                f"Cannot read {unreadable}.",
            )
        elif any(each.left for each in self._segments()) and (self._inventory.handed or "\0") in error:
            cls, lead, fault = (
                "checkpoint_corrupt",
                "A later stage was handed it too.",
                blame.Fault("", offer=EVERY),
            )
        elif unreadable or not has_trained:
            fault = blame.failed_load(catalog, error, unreadable, [] if has_trained else self._handed)
            if not fault or (
                fault.generation and any(map(self.other_runs.writers, fault.generation.versions))
            ):
                return None
            cls, lead = "checkpoint_corrupt", fault.summary
        else:
            return None
        summary, path = f"{lead} {diagnosis.summary}", unreadable or diagnosis.path
        finished.diagnosis = replace(diagnosis, cls=cls, summary=summary, path=path, advice=advice(cls))
        return fault

    def free_space(self) -> None:
        """Drop the spare copies, but for those of the newest healthy generation, and the older autosaves."""
        self.autosaves.thin(None, keep=1)
        thin(self.catalog, 0, 0, idle=True)


def rollback_steps(plan: Plan) -> list[int]:
    """The steps of the checkpoints and autosaves that the run's last stage could go back to."""
    catalog = Catalog(plan.folder.kept.resolve())
    found = (
        restart.candidates(catalog, segment, _patterns(plan), None, rollback=True)
        for segment in restart.trained(catalog)[-1:]
    )
    stages = [segment.start.stage for segment in restart.trained(catalog)[-1:]]
    autosaved = (each.name.step for stage in stages for each in Autosaves(plan).complete(stage))
    return sorted({*(offers[0].generation.step for offers in next(found, ())), *autosaved})


def _patterns(plan: Plan) -> list[str]:
    return [os.path.realpath(pattern) for pattern in plan.recipe.checkpoints.patterns]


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
