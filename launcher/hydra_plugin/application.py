"""Finds how to start the user's application again, as far as its call of `@hydra.main`."""

import os
import sys
from itertools import count
from pathlib import Path
from typing import NamedTuple

from launcher.config import hydra_private
from launcher.run.hydra_job import is_job
from launcher.run.plan import load_plan
from launcher.shared.variables import ATTEMPT_VARIABLE
from launcher.util.errors import UsageError

_MULTIRUN = ("-m", "--multirun")
_sweeps = count()


class Application(NamedTuple):
    """The start of each job's command."""

    words: list[str]  # after `python`
    cwd: str
    is_script: bool = True  # or else the job's function has to be pickled


def find(overrides: list[str]) -> Application:
    """The script with its options but without the sweep's `overrides`, if that would make the same call.

    Running the script again repeats all that it sets up at import, and lets spawned workers import it. A
    pickled function loses both. But it keeps the globals of a loop that calls `@hydra.main` a second time.
    """
    pickled = Application(["-m", __package__], os.getcwd(), is_script=False)
    main = sys.modules["__main__"]
    file, spec = getattr(main, "__file__", ""), getattr(main, "__spec__", None)
    name = os.path.basename(file)
    if next(_sweeps) or not hydra_private.is_in_hydra_main() or not os.path.isfile(file):
        return pickled
    names = (spec.name, spec.name.removesuffix(".__main__")) if spec else (name,)
    at = next((index for index, word in enumerate(sys.orig_argv) if os.path.basename(word) in names), None)
    # The script may have taken options of its own out of `sys.argv`, and will expect them again.
    started, *typed = sys.argv if at is None else sys.orig_argv[at:]
    if name != os.path.basename(sys.argv[0]) or (sys.argv[1:] and set(typed).isdisjoint(sys.argv[1:])):
        return pickled  # `sys.argv` was made up for the call, and a job's own would be dropped too
    program = ["-m", spec.name] if spec else [os.path.abspath(file)]
    # Python has joined the script's path to the folder that it started in, which the script may have left.
    cwd = file.removesuffix(f"/{started}") if file.endswith(f"/{started}") else os.getcwd()
    return Application([*program, *(word for word in typed if word not in (*overrides, *_MULTIRUN))], cwd)


def check_is_no_job() -> None:
    """A job whose script drops a part of `sys.argv` would launch itself, perhaps without end."""
    if attempt := os.environ.get(ATTEMPT_VARIABLE):
        command = load_plan(Path(attempt).parents[1]).command
        main = sys.modules["__main__"]
        program = spec.name if (spec := getattr(main, "__spec__", None)) else getattr(main, "__file__", None)
        if program in command and is_job(command):
            raise UsageError("This script is a job already, but has removed that from sys.argv.")
