"""Brings the records into line with the disk: what a death, a full disk or an outsider left unrecorded."""

import glob
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

from launcher.checkpoints import names
from launcher.checkpoints.contents import Verdict
from launcher.checkpoints.files import files_under
from launcher.checkpoints.judge import is_torn
from launcher.checkpoints.store import Store
from launcher.checkpoints.versions import ORIGIN, Generation, Stamp, Version
from launcher.layout import PACKAGE

JUDGE = "import sys; sys.path.append(sys.argv[1]); from checkpoints.judge import main; main()"
JUDGE_SECONDS = 600
APART = 1000  # a round that no save of the trainer's has


def judge(paths: list[str], python: str) -> list[Verdict | None]:
    """In a subprocess, as a pickle can use up memory even when none of its code runs."""
    lines: list[bytes] = []
    # The trainer's interpreter may exist only inside its container.
    for interpreter in (python, sys.executable):
        if len(lines) < len(paths):
            with suppress(OSError, subprocess.TimeoutExpired):
                lines = subprocess.run(
                    [interpreter, "-I", "-S", "-c", JUDGE, str(PACKAGE)],
                    input=json.dumps(paths).encode(),
                    capture_output=True,
                    timeout=JUDGE_SECONDS,
                ).stdout.splitlines()
    found = [json.loads(line) for line in lines] + [None] * (len(paths) - len(lines))
    return [fields and Verdict(*fields) for fields in found]


class Survey:
    """`began` is when the run did, by the file system's clock. `reached` is as far as it has got."""

    def __init__(self, store: Store, patterns: tuple[str, ...], began: int, reached: Generation) -> None:
        self.store, self.patterns, self.began, self.reached = store, patterns, began, reached
        self.written = [version for version in store if version.generation != ORIGIN]
        self.newest = max((version.generation for version in self.written), default=ORIGIN)
        self.models = {
            names.shape(version.path): version
            for version in sorted(self.written, key=lambda version: version.generation)
            if version.stamp and not version.plain
        }

    def run(self, python: str) -> None:
        candidates = {*self._at_known_paths(), *self._in_series(), *self._declared()}
        stamps = {path: stamp for path in candidates if (stamp := self._strange(path))}
        paths = sorted(stamps, key=lambda path: (stamps[path].mtime, path))
        whole = [path for path in paths if not is_torn(path)]
        verdicts = dict(zip(whole, judge(whole, python), strict=True))
        for path in paths:
            self._adopt(path, stamps[path], verdicts.get(path, Verdict(healthy=False)))

    def _at_known_paths(self) -> set[str]:
        return {version.path for version in self.written if not version.plain}

    def _in_series(self) -> list[str]:
        """Later members of a numbered series, which only a full disk leaves without even a claim."""
        if self.reached[:2] <= self.newest[:2]:
            return []
        since = max((version.stamp.mtime or 0 for version in self.written if version.stamp), default=0)
        found = []
        for shape, model in self.models.items():
            if len({version.generation.step for version in self.store.at(model.path)}) > 1:
                continue  # its number never changes, so it is a seed, and the others are not ours
            folder, name = os.path.split(model.path)
            if self.store.is_bundle(folder):
                pattern = os.path.join(glob.escape(os.path.dirname(folder)), "*", glob.escape(name))
            elif names.number(name) is not None:
                pattern = os.path.join(glob.escape(folder), "*")
            else:
                continue
            last = _count(model.path) or 0
            most = (last + 1) * self.reached.step / max(model.generation.step, 1)
            for path in glob.glob(pattern):
                is_next = names.shape(path) == shape and last < (_count(path) or 0) <= most
                if is_next and os.lstat(path).st_mtime_ns >= since:
                    found.append(path)
        return found

    def _declared(self) -> list[str]:
        matches = [path for pattern in self.patterns for path in glob.glob(pattern)]
        real = [path for path in matches if not os.path.islink(path)]
        inside = [file for path in real for file in files_under(path) if not _is_plain(file)]
        return inside + [path for path in real if not os.path.isdir(path)]

    def _strange(self, path: str) -> Stamp | None:
        """The stamp of a file that was written since the run began, and that no record describes."""
        try:
            status = os.lstat(path)
        except OSError:
            return None
        known = [version.stamp for version in self.store.at(path) if version.stamp]
        if status.st_mtime_ns < self.began:
            return None
        # The usual case needs no read, which counts where there are thousands.
        if len(known) == 1 and known[0].mtime and known[0].agrees(status.st_size, status.st_mtime_ns):
            return None
        return None if self.store.current(path) else Stamp.of(path)

    def _adopt(self, path: str, stamp: Stamp, verdict: Verdict | None) -> None:
        known = [version for version in self.store.at(path) if version.generation != ORIGIN]
        model = self.models.get(names.shape(path))
        declared = names.matching(path, self.patterns)
        version = Version(path, self.reached, stamp, (stamp.mtime or 0) / 1e9, names.shard(path) or 0)
        if model:
            version = replace(model, path=path, stamp=stamp, time=version.time, rank=version.rank, was=None)
        if verdict and (verdict.weights or verdict.optimizer):
            version = replace(version, weights=verdict.weights, optimizer=verdict.optimizer)
            version = replace(version, outline=model.outline if model else verdict.outline)
        elif declared and not model:
            version = replace(version, weights=True)
        # One that cannot be judged is not thereby corrupt.
        healthy = verdict is None or verdict.healthy
        generation = self._generation(path, known, verdict.step if verdict else None)
        if known and known[0].stamp:
            if known[0].stamp[:2] == stamp[:2] and healthy:  # only touched, or copied back
                generation, healthy = known[0].generation, known[0].healthy
                self.store.forget(known[0])
            elif not healthy:
                # Apart, so that an intact copy of what was there stays usable.
                generation = known[0].generation._replace(round=APART)
        self.store.add(replace(version, generation=generation, healthy=healthy))

    def _generation(self, path: str, known: list[Version], own: int | None) -> Generation:
        if known and known[0].stamp is None:
            return known[0].generation
        attempt, most = self.reached.attempt, self.reached.step
        count = _count(names.matching(path, self.patterns) or path)
        for sibling in self.store if count is not None else ():  # another rank's part, or its folder
            if (
                _count(sibling.path) == count
                and sibling.generation.attempt == attempt
                and sibling.path != path
            ):
                return sibling.generation
        least = self.newest.step if self.newest.attempt == attempt else 0
        # Where nothing better is known, the step reached errs on the side that is safe for a rollback.
        guesses = [step for step in (own, count) if step is not None and least <= step <= (most or step)]
        generation = Generation(attempt, guesses[0] if guesses else max(most, least))
        while any(version.generation == generation for version in known):
            generation = generation._replace(round=generation.round + 1)
        return generation


def _is_plain(path: str) -> bool:
    """Holds no weights: a text, a marker such as `DONE`, or the empty part of a rank with nothing to save."""
    with suppress(OSError):
        return names.is_text(path) or not (names.has_checkpoint_suffix(path) or os.path.getsize(path))
    return False


def _count(path: str) -> int | None:
    own = names.number(path)
    return names.number(os.path.dirname(path)) if own is None else own
