"""What a run was made from: its settings, its versions and its code."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import psutil

from launcher import __version__
from launcher.run.plan import Plan
from launcher.run.redaction import Redactor
from launcher.shared.paths import RunFolder
from launcher.util.errors import UsageError

LIBRARIES = ("torch", "transformers", "lightning", "pytorch_lightning", "accelerate", "deepspeed", "xformers")
CODE = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin")
FINGERPRINTED_FILES = 2000
SNAPSHOT_FILES = 20_000
DATA_FOLDER_ENTRIES = 1000  # a folder with more is taken for data


def collect(plan: Plan) -> dict[str, Any]:
    """The provenance for the ledger, without secrets.

    `opener` is this process: while it lives, a run that waits for its turn is not lost.
    """
    opener = psutil.Process()
    config = {key: value for key, value in msgspec.to_builtins(plan).items() if key != "source"}
    return {
        "versions": {"launcher": __version__, **_versions(plan.python)},
        **_commit(_code_root(plan)),
        "config": Redactor(plan).data(config),
        "opener": [socket.gethostname(), opener.pid, opener.create_time()],
    }


@cache
def _versions(python: str) -> dict[str, str]:
    """The libraries' versions, from their folders' names: starting the interpreter would take too long."""
    prefix = Path(shutil.which(python) or python).parent.parent
    sites = map(Path, sys.path) if python == sys.executable else prefix.glob("lib/python3*/site-packages")
    versions: dict[str, str] = {}
    for site in sites:
        for found in site.glob("*.dist-info"):
            name, _, version = found.stem.partition("-")
            if name in LIBRARIES:
                versions.setdefault(name, version)
    return versions


@cache
def _commit(folder: Path) -> dict[str, Any]:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=2)
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = result.stdout.decode(errors="replace").splitlines()
    commits = [line.split()[-1] for line in lines if line.startswith("# branch.oid")]
    return {"commit": commits[0], "dirty": any(not line.startswith("#") for line in lines)} if commits else {}


def _named(plan: Plan, suffixes: tuple[str, ...]) -> list[Path]:
    """The files that the command names."""
    paths = (os.path.join(plan.cwd, word.rpartition("=")[2]) for word in plan.command)
    return [Path(os.path.abspath(path)) for path in paths if path.endswith(suffixes) and os.path.isfile(path)]


def _code_root(plan: Plan) -> Path:
    scripts = _named(plan, (".py",))
    home = plan.code_dir or plan.cwd
    return scripts[0].parent if scripts and not scripts[0].is_relative_to(home) else Path(home)


def _modules(folder: str) -> Iterator[str]:
    """Python files here and in the packages below. Other folders may hold what the trainer writes."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in sorted(islice(entries, FINGERPRINTED_FILES), key=lambda entry: entry.name):
            if entry.name.endswith(".py"):
                yield entry.path
            elif entry.is_dir(follow_symlinks=False) and (
                entry.name == "src" or os.path.exists(f"{entry.path}/__init__.py")
            ):
                yield from _modules(entry.path)


def fingerprint(plan: Plan) -> str | None:
    """A checksum that changes when the user's code is modified. None when no code was found."""
    paths = {str(path) for path in _named(plan, CODE)}
    folders = {script.parent for script in _named(plan, (".py",))}
    if not (plan.snapshot and folders):
        folders.add(_code_root(plan))
    for folder in folders:
        paths.update(islice(_modules(str(folder)), FINGERPRINTED_FILES))
    stamps = []
    for path in sorted(paths):
        with suppress(OSError):
            status = os.stat(path)
            stamps.append((path, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:12] if stamps else None


def _sources(folder: Path, run_dir: Path) -> Iterator[Path]:
    """Code and configuration, without environments, data sets and runs."""
    entries = list(islice(folder.iterdir(), DATA_FOLDER_ENTRIES + 1))
    if len(entries) > DATA_FOLDER_ENTRIES:
        return
    for entry in entries:
        if entry.name.startswith(".") or entry == run_dir or not os.access(entry, os.R_OK):
            continue
        if entry.is_file() and entry.suffix in CODE:
            yield entry
        elif entry.is_dir() and not entry.is_symlink():
            marks = (entry / "pyvenv.cfg", entry / "conda-meta", RunFolder(entry).ledger)
            if not any(map(os.path.exists, marks)):
                yield from _sources(entry, run_dir)


def _mirror(root: Path, files: list[Path], copy: Path) -> None:
    """Copy `files`, and link whatever lies beside them, so that code still finds its data."""
    copy.mkdir(mode=0o700, parents=True, exist_ok=True)
    folders = sorted({parent for file in files for parent in file.relative_to(root).parents})
    for folder in folders:
        if (copy / folder).is_symlink():  # from an earlier snapshot, when it held no code
            (copy / folder).unlink()
        (copy / folder).mkdir(exist_ok=True)
    for file in files:
        (copy / file.relative_to(root)).unlink(missing_ok=True)
        shutil.copy2(file, copy / file.relative_to(root))
    for folder in folders:
        for entry in (root / folder).iterdir():
            if entry.name != "__pycache__" and not copy.is_relative_to(entry):
                with suppress(FileExistsError):
                    (copy / folder / entry.name).symlink_to(entry)


def snapshot(plan: Plan) -> Plan:
    """Copy the code into the run's folder, and return the plan that runs the copy."""
    root, copy = _code_root(plan), Path(plan.snapshot_dir)
    if any(path.is_relative_to(copy) for path in (root, *_named(plan, CODE))):
        return plan  # a resumed run keeps its copy
    try:
        files = list(islice(_sources(root, plan.folder.path), SNAPSHOT_FILES + 1))
        if not 0 < len(files) <= SNAPSHOT_FILES:
            amount = f"more than {SNAPSHOT_FILES:,}" if files else "no"
            raise UsageError(f"snapshot=true found {amount} files of code in {root}.")
        _mirror(root, files, copy)
    except OSError as error:
        raise UsageError(f"snapshot=true cannot copy {root}: {error}") from error

    def moved(path: str, among: set[Path]) -> str:
        original = Path(os.path.abspath(os.path.join(plan.cwd, path)))
        return str(copy / original.relative_to(root)) if original in among else path

    copied = set(files)
    parts = (word.rpartition("=") for word in plan.command)
    command = [name + equals + moved(value, copied) for name, equals, value in parts]
    env = dict(plan.env)
    if search := env.get("PYTHONPATH", os.environ.get("PYTHONPATH")):
        folders = {parent for file in files for parent in file.parents if parent.is_relative_to(root)}
        env["PYTHONPATH"] = os.pathsep.join(moved(path, folders) for path in search.split(os.pathsep))
    if plan.code_dir:  # it works in its run folder, and finds all its code by absolute paths
        return replace(plan, command=command, env=env, code_dir=str(copy))
    # A script imports from beside itself. `python -m` and shell scripts find code in the working folder.
    return replace(plan, command=command, env=env, cwd=plan.cwd if _named(plan, (".py",)) else str(copy))
