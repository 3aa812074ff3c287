"""All that the attempt loop asks about checkpoints. Every call may be repeated after a death."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from launcher.checkpoints.model import Checkpoint
from launcher.checkpoints.store import Store
from launcher.checkpoints.versions import ORIGIN, Generation, Version
from launcher.plan import Plan
from launcher.supervisor.keeper.aside import Aside
from launcher.supervisor.keeper.history import History
from launcher.supervisor.keeper.pointers import Pointers
from launcher.supervisor.keeper.rewind import Rewind
from launcher.supervisor.keeper.survey import Survey
from launcher.supervisor.messages import Event
from launcher.traces import read_beat

RECENT_SAVES = 16  # of each rank: the events that may have to stand in for records


@dataclass
class Review:
    newest: Checkpoint | None = None
    resumed: bool | None = None
    warnings: list[str] = field(default_factory=list)


class Keeper:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.store = Store(plan.folder.kept)
        self._patterns = tuple(map(os.path.realpath, plan.recipe.checkpoints.patterns))
        self._began = plan.folder.kept / "began"
        self._unreadable: Event | None = None

    def review(self, number: int, events: list[Event], chosen: Checkpoint | None) -> Review:
        """Take stock after attempt `number`, which was meant to load `chosen`."""
        self.store.refresh()
        saves = [event for event in events if event["kind"] == "saved" and "record" in event]
        recent = sorted(saves, key=lambda event: event["time"])[-RECENT_SAVES * self._world :]
        for folder in {os.path.dirname(event["path"]) for event in recent}:
            with suppress(OSError):  # opening a folder makes NFS show what other nodes have put there
                os.close(os.open(folder, os.O_RDONLY))
        for event in reversed(recent):
            version = Version.decode(event["record"])
            if not self.store.current(version.path) and version.is_at(version.path):
                self.store.add(version)
        ranks = {event["rank"] for event in events if event["kind"] == "start"}
        if ranks and ranks <= {event["rank"] for event in events if event["kind"] == "exit"}:
            with suppress(OSError):
                self._ended(number).touch()
        self._unreadable = next((e for e in reversed(events) if e["kind"] == "unreadable"), None)
        review = Review(self.choose(), _resumed(events, chosen))
        if chosen and review.resumed is False:
            review.warnings.append(
                f"the script did not load {chosen.path} (step {chosen.step}); what it overwrote is in "
                f"{self.store.folder / 'pinned'}. If it resumes only when told to, give its arguments "
                "for that, such as resume_args='[--resume,\"{checkpoint}\"]'"
            )
        return review

    def choose(self, before: int | None = None, depth: int = 1) -> Checkpoint | None:
        """The newest usable one, or the `depth`th newest, up to step `before`; failing that, the oldest."""
        history = self._history()
        chosen = None
        for generation in history.usable():
            chosen = generation
            depth -= before is None or generation.step <= before
            if depth <= 0:
                break
        return history.checkpoint(chosen) if chosen else None

    def condemn(self, path: str | None, chosen: Checkpoint | None) -> bool:
        """Put aside the generation that the trainer could not read. False if it is none of this run's."""
        history = self._history()
        unreadable = self._unreadable or {}
        named = path or unreadable.get("path")
        real = os.path.realpath(os.path.join(self.plan.cwd, named)) if named else None
        # Ids come before paths: if this call is a repeat, the path has a good checkpoint by now.
        if unreadable.get("id") and real == unreadable["path"]:
            generation = Generation.parse(unreadable["id"])
        elif chosen and (real is None or (real + os.sep).startswith(chosen.path + os.sep)):
            generation = Generation.parse(chosen.id)
        else:
            there = [v for v in self.store.under(real) if v.is_at(v.path)] if real else []
            generation = there[0].generation if len({v.generation for v in there}) == 1 else ORIGIN
        if generation == ORIGIN:
            return False
        doomed = history.generations.get(generation, [])
        Rewind(history, Aside(self.store)).clear(doomed)
        for version in doomed:
            self.store.forget(version)
        return True

    def restore(self, target: Checkpoint | None, rollback: bool) -> list[str]:
        """Put `target` where the script will look. Returns the paths that were put aside for it."""
        history = self._history()
        generation = Generation.parse(target.id) if target else ORIGIN
        aside = Aside(self.store)
        rewind = Rewind(history, aside)
        doomed = rewind.doomed(generation, rollback)
        rewind.clear(doomed)
        rewind.put_back(generation, doomed)
        Pointers(history, self.plan.recipe.checkpoints, self.plan.cwd, aside).aim(
            generation if target else None
        )
        for version in doomed:
            self.store.forget(version)
        return aside.moved

    def free_space(self) -> int:
        """Drop the spare copies, but for those of the newest usable generation. Returns their size."""
        needed = set(islice(self._history().usable(), 1))
        return self.store.drop(version for version in self.store.spares() if version.generation not in needed)

    @property
    def _world(self) -> int:
        return self.plan.nodes * self.plan.nproc

    def _history(self) -> History:
        with suppress(OSError):  # on a full disk, what is there already must still be found
            self.store.create()
            self._began.touch(exist_ok=False)
        self.store.files.sweep()
        self.store.refresh()
        attempts = [int(path.name) for path in self.plan.folder.attempts.glob("*") if path.name.isdigit()]
        if attempts:
            reached = Generation(max(attempts), max(self._steps(max(attempts)), default=0))
            marker = self._began if self._began.exists() else self.plan.folder.attempts
            Survey(self.store, self._patterns, marker.stat().st_mtime_ns, reached).run(self.plan.python)
        return History(self.store, self._patterns, self._passed)

    def _steps(self, attempt: int) -> list[int]:
        beats = map(read_beat, self.plan.folder.attempt(attempt).path.glob("rank-*.beat"))
        return [beat.step for beat in beats if beat]

    def _passed(self, generation: Generation) -> bool:
        reached = min(self._steps(generation.attempt), default=0)
        return reached > generation.step or self._ended(generation.attempt).exists()

    def _ended(self, attempt: int) -> Path:
        """There if every rank's script ended by itself, so that its last save is all that it meant to be."""
        return self.store.folder / f"ended-{attempt:03d}"


def _resumed(events: list[Event], chosen: Checkpoint | None) -> bool | None:
    loaded = {event["rank"]: event.get("id") for event in events if event["kind"] == "loaded"}
    failed = {event.get("id") for event in events if event["kind"] == "unreadable"}
    if chosen is None:
        return None
    if set(loaded.values()) - failed == {chosen.id}:
        return True
    # An attempt that died before its first step may not have come as far as loading.
    return False if any(event["kind"] in ("abilities", "saved") for event in events) else None
