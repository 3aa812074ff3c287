"""What the supervisors need when pyxis' options on their srun put them in the trainer's container."""

import os
import sys
from itertools import pairwise

from launcher.command import srun
from launcher.run.plan import Plan
from launcher.shared.paths import PACKAGE, is_under
from launcher.slurm import relay

_SYSTEM = ("/", "/usr", "/usr/local")  # mounting one of these would hide the image's own


def _value(plan: Plan, name: str) -> str:
    """The option's value, or nothing. Of several mentions, srun passes on only the last."""
    words = plan.srun_options
    joined = [f"{word}={after}" if word == name else word for word, after in pairwise([*words, ""])]
    return next((word.partition("=")[2] for word in reversed(joined) if word.startswith(f"{name}=")), "")


def _users_mounts(plan: Plan) -> list[str]:
    value = _value(plan, "--container-mounts") or os.environ.get("PYXIS_CONTAINER_MOUNTS", "")
    return value.split(",") if value else []


def is_used(plan: Plan) -> bool:
    has_srun = plan.executor == "slurm" or "SLURM_JOB_ID" in os.environ
    return has_srun and bool(_value(plan, "--container-image") or _value(plan, "--container-name"))


def workdir(plan: Plan) -> str | None:
    return os.path.normpath(folder) if (folder := _value(plan, "--container-workdir")) else None


def system_folder() -> str | None:
    """The folder of the launcher's Python, if that is one that cannot be mounted."""
    return sys.base_prefix if sys.base_prefix in _SYSTEM else None


def mounts(plan: Plan) -> list[str]:
    """The folders that must be in the container under their own names, less those that the user mounts."""
    targets = [os.path.normpath(mount.split(":")[:2][-1]) for mount in _users_mounts(plan)]
    # All the elements of an array share one srun line.
    runs = os.path.dirname(plan.run_dir) if plan.swept else plan.run_dir
    python = os.path.dirname(os.path.dirname(os.path.realpath(sys.executable)))
    wanted = {runs, sys.prefix, sys.base_prefix, python, str(PACKAGE.parent)}
    wanted |= {folder for folder in (plan.cwd, plan.code_dir) if folder and os.path.isdir(folder)}
    found: list[str] = []
    for path in sorted(wanted.difference(_SYSTEM)):
        if not any(is_under(path, folder) for folder in (*targets, *found)):
            found.append(path)
    return found


def adapted(plan: Plan, argv: list[str]) -> list[str]:
    """The supervisors' srun command, with what they need if it starts a container."""
    if not srun.starts_container(plan.srun_options):
        return argv
    pairs = [f"{path}:{path}" for path in mounts(plan)] if is_used(plan) else []
    # Ours come first, so that the user's mounts further down are not hidden.
    ours = [f"--container-mounts={','.join(pairs + _users_mounts(plan))}"] if pairs else []
    return [sys.executable, "-I", "-S", relay.__file__, *argv, *ours]
