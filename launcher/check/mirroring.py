"""Moves a plan into the mirror: its working folder, the home folder, and the paths that its command names."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.probe.rehearsal.mirror import Mirror
from launcher.probe.shadow import CACHE_VARIABLES
from launcher.run.plan import Plan
from launcher.shared.paths import is_under
from launcher.shared.rehearsal import MIRROR

# What is copied beforehand, for writers that Python cannot see. The rest stays behind links.
MOST_ENTRIES, MOST_IN_A_FOLDER = 10_000, 1_000
MOST_BYTES, MOST_IN_A_FILE = 500 * 10**6, 100 * 10**6
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}


def named_paths(plan: Plan) -> list[str]:
    """The working folder, and whatever else the command may mean as a path. They need not exist."""
    values = [*plan.command, *plan.vars.values(), *plan.env.values()]
    words = (word.rpartition("=")[2] for word in values if word != plan.python)
    paths = (os.path.join(plan.cwd, os.path.expanduser(word)) for word in words if word)
    return list(dict.fromkeys([plan.cwd, *map(os.path.normpath, paths)]))


def nearest_folder(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def move(plan: Plan, scratch: str) -> Plan:
    """Build the mirror, point this process's environment at it, and return the plan that runs in it."""
    mirror = Mirror(os.path.join(scratch, MIRROR))

    def moved(word: str) -> str:
        name, equals, path = word.rpartition("=")
        is_path = os.path.isabs(path) and ":" not in path and nearest_folder(path) != "/"
        is_kept = any(is_under(path, each) for each in (scratch, plan.python, "/dev/null", "/proc"))
        if not is_path or is_kept:
            return word
        mirror.unlink_way(mirror.of(nearest_folder(path)))
        return name + equals + mirror.root + path

    named = [path for path in named_paths(plan) if os.path.exists(path) and not is_under(path, scratch)]
    # A script imports what lies beside it, and Python looks for that beside the target of a link.
    named += [os.path.dirname(path) for path in named if path.endswith(".py")]
    _copy(mirror, [mirror.of(path) for path in named if path != "/"], scratch)
    for name in ("HOME", *CACHE_VARIABLES):
        if name in os.environ:
            os.environ[name] = moved(os.environ[name])
    layout = plan.recipe.checkpoints
    layout = replace(layout, **{key: list(map(moved, globs)) for key, globs in vars(layout).items()})
    mirror.unlink_way(mirror.of(plan.cwd))
    return replace(
        plan,
        cwd=plan.cwd if is_under(plan.cwd, scratch) else mirror.of(plan.cwd),
        command=list(map(moved, plan.command)),
        resume_args=list(map(moved, plan.resume_args)),
        vars={name: moved(value) for name, value in plan.vars.items()},
        env={name: moved(value) for name, value in plan.env.items()},
        recipe=replace(plan.recipe, checkpoints=layout),
    )


def _copy(mirror: Mirror, places: list[str], scratch: str) -> None:
    room = MOST_BYTES
    for file in _files(mirror, places, scratch):
        with suppress(OSError):
            size = os.path.getsize(file)
            if mirror.leads_out(file) and (size <= min(room, MOST_IN_A_FILE) or file.endswith(".py")):
                mirror.copy(file)
                room -= size


def _files(mirror: Mirror, places: list[str], scratch: str) -> Iterator[str]:
    """Make real folders of `places` and of what lies below, the nearest first, and yield their files."""
    waiting, entries = deque(dict.fromkeys(places)), 0
    seen = {scratch}
    while waiting:
        place = waiting.popleft()
        if place in places:
            mirror.unlink_way(place)
        if os.path.isfile(place):
            yield place
        elif entries < MOST_ENTRIES and (real := os.path.realpath(place[len(mirror.root) :])) not in seen:
            seen.add(real)
            with suppress(OSError):
                names = os.listdir(place)
                if place in places or (len(names) <= MOST_IN_A_FOLDER and _ENVIRONMENTS.isdisjoint(names)):
                    mirror.unlink_way(place)
                    entries += len(names)
                    waiting += (os.path.join(place, name) for name in sorted(names) if name[0] != ".")
