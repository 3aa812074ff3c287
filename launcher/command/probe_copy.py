"""The code that runs in the trainer's interpreter, and its copy for a trainer in a container."""

from pathlib import Path

from launcher.run.plan import Plan
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import PACKAGE

# These packages are imported, as `_launcher`, by an interpreter that need not have the launcher installed.
# So they keep to Python 3.8, the standard library, the trainer's torch, and relative imports of each other.
TRAINER_SIDE = ("shared", "checkpoints", "probe", "warm")


def package(plan: Plan) -> Path:
    """Our package as the trainer sees it. A container sees the run's folder, but perhaps not our own."""
    return plan.folder.path / "probe" / PACKAGE.name if plan.prefix else PACKAGE


def copy_probe(plan: Plan) -> None:
    """Make the copy that `package` names, or bring an older release's up to date."""
    if not plan.prefix:
        return
    sources = [source for name in TRAINER_SIDE for source in (PACKAGE / name).rglob("*.py")]
    copies = {package(plan) / each.relative_to(PACKAGE): each for each in (PACKAGE / "__init__.py", *sources)}
    for stale in set(package(plan).rglob("*.py")) - copies.keys():  # it could hide a module that has moved
        stale.unlink(missing_ok=True)
    for target, source in copies.items():
        if not target.exists() or target.read_bytes() != source.read_bytes():
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, source.read_bytes())
