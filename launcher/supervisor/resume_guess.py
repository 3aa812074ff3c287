"""Guesses how to tell a script to resume, and judges the guess once an attempt has tried it.

All its state is in the ledger: `Began.guess` says what was tried, and `Finished.guess` how that went.
"""

import json
import os
from itertools import pairwise
from typing import Any

import msgspec

from launcher.checkpoints import journal
from launcher.checkpoints.catalog import Catalog, Generation, Segment
from launcher.checkpoints.restore import restart
from launcher.checkpoints.restore.blame import Fault, failed_load
from launcher.checkpoints.restore.choice import MID_EPOCH, Offer, root
from launcher.checkpoints.restore.undo import undo
from launcher.checkpoints.verify import GUESS_PROBLEMS, PROBLEMS
from launcher.diagnosis.classes import SCHEDULER_CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.policy.resume_flags import Guess, Option, rank
from launcher.run.plan import Plan
from launcher.run.records import Finished
from launcher.run.replay import Attempt
from launcher.shared import jsonlines, resume_orders
from launcher.shared.events import Event, ResumeOptions, TrainingCallEnded, decode_all, of_type
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import is_under
from launcher.supervisor.run_log import RunLog

MOST_WRONG = 3  # guesses, after which a run stops guessing
NEVER_THE_GUESS = ("cancelled", "nan_loss", "disk_full", *SCHEDULER_CLASSES)
# Failures that are put down to a guess only when it meets them twice running.
SELDOM_THE_GUESS = ("killed", "node_failure", "gpu_hardware", "rendezvous", "network", "io_error")
ERRORS = ("user_error", "data_error", "unknown")  # what a script raises over an argument that it cannot use
ADVICE = "Say how the script resumes, as in resume_args='--resume {checkpoint}', or set resume_args=never."


class ResumeGuesser:
    """Picks the guess for each restart. The probe hands it to the script, and stops one that fails."""

    def __init__(self, plan: Plan, log: RunLog) -> None:
        self.plan, self.log, self.run = plan, log, log.run

    def prepare(
        self, number: int, catalog: Catalog, segment: Segment | None, offers: list[Offer]
    ) -> Guess | None:
        """Pick the guess for attempt `number`, if there is one to try, and tell its probe."""
        file = self.plan.folder.attempt(number).path / resume_orders.FILE_NAME
        file.unlink(missing_ok=True)  # left by a supervisor that died before it began the attempt
        if not (segment and offers and (guess := self._choose(catalog, segment, offers[0].generation))):
            return None
        orders = msgspec.to_builtins(guess) | (self._calls(segment) if guess.is_method else {})
        orders |= {"is_path": guess.is_path, "is_confirmed": self._is_confirmed(guess)}
        orders |= {"value": offers[0].path} if guess.is_path else {}
        write_atomically(file, json.dumps(orders).encode())
        return guess

    def _choose(self, catalog: Catalog, segment: Segment, generation: Generation) -> Guess | None:
        if self.plan.tells_to_resume or self.plan.recipe.name:
            return None
        if segment.left and not (self.run.last and self.run.last.diagnosis):
            return None  # the run had finished, so this is no restart
        wrong = self._wrong()
        is_own = generation.step and generation is not root(segment).parent  # and not an earlier stage's
        if not is_own or generation.segment.attempt < self.run.first_attempt or len(wrong) >= MOST_WRONG:
            return None
        if any(map(self._has_resumed_unaided, self.run.experiment)):
            return None
        guesses = [*self._methods(segment), *self._flags(catalog, segment)]
        return next((guess for guess in guesses if guess not in wrong), None)

    def refused(self) -> set[str] | None:
        """The kinds of path that the guess in use must not be given, if there are any."""
        skipped = {each.began.guess for each in self._with_outcome("skips")} - self._wrong()
        return {MID_EPOCH} if skipped and not self.plan.tells_to_resume else None

    def _with_outcome(self, outcome: str) -> list[Attempt]:
        return [each for each in self.run.experiment if each.finished and each.finished.guess == outcome]

    def _is_confirmed(self, guess: Guess) -> bool:
        return any(each.began.guess == guess for each in self._with_outcome("confirmed"))

    def _wrong(self) -> set[Guess | None]:
        # If the script failed as early without the guess, it had a bug, which the user may have mended since.
        excused = {
            tried.number
            for tried, plain in pairwise(self.run.experiment)
            if plain.diagnosis and plain.diagnosis.cls in (*ERRORS, "environment")
            if not (plain.began.guess or plain.resumed) and plain.launch < self.run.launch
        }
        return {each.began.guess for each in self._with_outcome("wrong") if each.number not in excused}

    def _has_resumed_unaided(self, attempt: Attempt) -> bool:
        """Whether the script went on by itself when the run had a checkpoint."""
        guess = attempt.began.guess
        is_aided = guess and (not guess.is_method or (attempt.finished and attempt.finished.guess))
        hows = {each.how for each in attempt.resumed.values()}
        return bool(attempt.began.checkpoint and not is_aided and hows & {journal.RESUMED, journal.UNPLACED})

    def _events(self, attempt: int) -> list[Event]:
        lines = jsonlines.read(self.plan.folder.attempt(attempt).rank(0, "events"))
        return decode_all(
            each for each in lines if each.get("kind") in (ResumeOptions.kind, TrainingCallEnded.kind)
        )

    def _report(self, segment: Segment) -> ResumeOptions | None:
        reports = of_type(self._events(segment.attempt), ResumeOptions)
        return next((each for each in reversed(reports) if each.segment == segment.id), None)

    def _methods(self, segment: Segment) -> list[Guess]:
        call = report.call if (report := self._report(segment)) else None
        return [Guess(call["via"], call["program"], call["name"])] if call and call["is_free"] else []

    def _calls(self, segment: Segment) -> dict[str, Any]:
        """The call of `fit` or `train` that the segment belongs to, and the run's other calls."""
        own = self._report(segment)
        assert own and own.call
        others: dict[tuple[int, int], dict[str, Any]] = {}
        for attempt in range(max(1, self.run.first_attempt), segment.attempt + 1):
            for each in of_type(self._events(attempt), ResumeOptions):
                is_other = each.call != own.call if attempt == segment.attempt else each.stage != own.stage
                if each.call and is_other:
                    others[each.stage, each.call["number"]] = each.call
        ends = of_type(self._events(segment.attempt), TrainingCallEnded)
        has_ended = any((each.pid, each.number) == (own.pid, own.call["number"]) for each in ends)
        return {"call": own.call | {"has_ended": has_ended}, "other_calls": list(others.values())}

    def _flags(self, catalog: Catalog, segment: Segment) -> list[Guess]:
        report = self._report(segment)
        if not report or not restart.is_first_stage(catalog, segment):
            return []
        confirmed = [
            guess
            for each in self._with_outcome("confirmed")
            if (guess := each.began.guess) and any(guess.name == option["name"] for option in report.options)
        ]
        if segment.left:  # with no step left to take, nothing could confirm a new guess
            return confirmed
        options = msgspec.convert(report.options, list[Option])
        for option in options:
            if option.state == "passed" and self._names_own_checkpoint(catalog, option):
                option.state = "default"
        has_started_over = any(
            each.finished and each.finished.resumed is False for each in self.run.experiment
        )
        return [*confirmed, *rank(options, has_started_over)]

    def _names_own_checkpoint(self, catalog: Catalog, option: Option) -> bool:
        """Whether the user has pointed the option at where the run saves, as in `--resume out/last.pt`."""
        words = [part for word in self.plan.command for part in word.split("=", 1)]
        values = (after for before, after in pairwise(words) if before == option.name)
        filled = (value.replace("{run_dir}", self.plan.run_dir) for value in values)
        places = [os.path.realpath(os.path.join(self.plan.cwd, value)) for value in filled]
        return any(is_under(path, place) for place in places for path in catalog.versions)

    def _tried(self, catalog: Catalog) -> Guess | None:
        """The latest attempt's guess. A method gets one only if the script passes no checkpoint itself."""
        guess = self.run.last.began.guess if self.run.last else None
        return guess if guess and (not guess.is_method or catalog.noted(journal.Handed)) else None

    def announce(self, catalog: Catalog) -> None:
        """Say that the guess has worked. Called when a stage is seen to have resumed."""
        guess = self._tried(catalog)
        if guess and guess.is_method:
            self.log.note(f"The script passed no checkpoint, so the launcher did: `{guess}`.")
        elif guess and not self._is_confirmed(guess):
            self.log.note(f"The guess was right: the script resumes with `{guess}`.")

    def review(self, catalog: Catalog, finished: Finished, fault: Fault | None) -> bool:
        """Judge the attempt's guess. If it was wrong, take back what it did to any file, and return True."""
        if not (guess := self._tried(catalog)):
            return False
        own = [each for each in catalog.segments.values() if each.attempt == catalog.attempt]
        resumed = [each for each in own if each.start.how == journal.RESUMED and not _problem(each)]
        has_worked = bool(resumed) and finished.step is not None
        problem = _problem(fault.segment) if fault and fault.segment else None
        if problem in GUESS_PROBLEMS:
            reason: str | None = PROBLEMS[problem].format(handed="the checkpoint")
        elif fault:
            reason = None if self._is_confirmed(guess) else fault.summary
        else:
            reason = self._blame(catalog, guess, finished, resumed)
        if not reason:
            finished.guess = "confirmed" if has_worked else "open"
            return False

        # The stages that trained before it went wrong stay as they are.
        spoiled = [fault.segment] if fault and fault.segment else [] if has_worked else resumed
        since = min((each.place for each in spoiled), default=len(catalog.segments))
        void = [each for each in own if each.place >= since]
        if not any(each.starts for each in own if each not in void):
            void, finished.step = own, None
        undo(catalog, {each: None for segment in void for each in segment.generations if not each.undone})
        catalog.record(*(journal.Reviewed([], each.id) for each in void))
        can_go_back = problem == "skips" and guess.is_path and not self.refused()
        finished.guess, finished.doubts, finished.idle = "skips" if can_go_back else "wrong", [], []
        summary = f"The guess `{guess}` did not work: {reason.rstrip('.')}."
        finished.diagnosis = Diagnosis("checkpoint_corrupt", summary, advice=ADVICE)
        return True

    def _blame(
        self, catalog: Catalog, guess: Guess, finished: Finished, resumed: list[Segment]
    ) -> str | None:
        """Why the guess is at fault for how the attempt ended, although no rank rejected its start."""
        diagnosis, is_confirmed = finished.diagnosis, self._is_confirmed(guess)
        if diagnosis is None:
            is_sound = guess.is_method or (resumed and (is_confirmed or finished.step is not None))
            return None if is_sound else PROBLEMS["idle"]
        if resumed and finished.step is not None:
            # The option also reaches the script's next stage, which has no checkpoint yet.
            is_between = not guess.is_method and resumed[-1].left and diagnosis.cls in ERRORS
            return diagnosis.summary if is_between and not self._has_later_stage(resumed[-1]) else None
        if self.has_other_cure(diagnosis):
            return None
        if diagnosis.cls in NEVER_THE_GUESS or any(
            each.has_returned for each in catalog.noted(journal.Handed)
        ):
            return None
        if is_confirmed and (
            diagnosis.cls not in ERRORS or failed_load(catalog, diagnosis.summary, None, [])
        ):
            return None  # a damaged checkpoint, say, which is dealt with as under `resume_args`
        before = self.run.attempts[-2]
        is_again = before.began.guess == guess and before.finished and before.finished.guess == "open"
        return diagnosis.summary if is_again or diagnosis.cls not in SELDOM_THE_GUESS else None

    def has_other_cure(self, diagnosis: Diagnosis) -> bool:
        """Whether an error before the first step is known to say nothing about the path that was handed."""
        name, policy = "trust_own_checkpoints", self.plan.policy
        has_rung = any(name in rung.remedies for rung in policy.ladders.get(diagnosis.cls, []))
        is_left = has_rung and name not in (*self.run.remedies, *policy.forbidden())
        return bool(diagnosis.sample) or (is_left and "own_checkpoint" in diagnosis.facts)

    def _has_later_stage(self, segment: Segment) -> bool:
        reports = of_type(self._events(segment.attempt), ResumeOptions)
        return bool(reports) and reports[-1].segment != segment.id


def _problem(segment: Segment) -> str | None:
    return next((start.problem for _, start in sorted(segment.starts.items()) if start.problem), None)
