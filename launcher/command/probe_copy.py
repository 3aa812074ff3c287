"""Copies the code that runs inside the trainer to the run's folder, where a container can see it."""

from pathlib import Path

from launcher.run.plan import Plan
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import PACKAGE

# These packages are imported, as `_launcher`, by an interpreter that need not have the launcher installed.
# So they keep to Python 3.8, the standard library, the trainer's torch, and relative imports of each other.
TRAINER_SIDE = ("shared", "checkpoints", "probe", "warm")


def package(plan: Plan) -> Path:
    """The path from which the trainer imports our package. A container may not see where we are installed."""
    return plan.folder.path / "probe" / PACKAGE.name if plan.prefix else PACKAGE


def copy_probe(plan: Plan) -> None:
    """Create the copy if the plan needs one, or update a copy that an older release made."""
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
