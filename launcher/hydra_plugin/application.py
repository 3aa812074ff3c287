"""Finds the command that starts the user's application again."""

import os
import sys

from launcher.config import hydra_private

WITHOUT_SCRIPT = ["-m", __package__]
_MULTIRUN = ("-m", "--multirun")


def command(overrides: list[str]) -> list[str] | None:
    """The words after `python`, less the `overrides` of the whole sweep. None if no script started it.

    Running the script again repeats all that it sets up at import, and lets spawned workers and Lightning's
    own ranks import it. A pickled function would lose both.
    """
    main = sys.modules["__main__"]
    file, spec = getattr(main, "__file__", ""), getattr(main, "__spec__", None)
    name = os.path.basename(file)
    if not (hydra_private.is_in_hydra_main() and os.path.isfile(file)):
        return None
    if name != os.path.basename(sys.argv[0]):  # a test runner, say, which has set `sys.argv` for the call
        return None
    # The script may have taken options of its own out of `sys.argv`, and will expect them again.
    names = (spec.name, spec.name.removesuffix(".__main__")) if spec else (name,)
    typed = sys.orig_argv
    at = next((index for index, word in enumerate(typed) if os.path.basename(word) in names), None)
    words = sys.argv[1:] if at is None else typed[at + 1 :]
    program = ["-m", spec.name] if spec else [os.path.abspath(file)]
    return [*program, *(word for word in words if word not in (*overrides, *_MULTIRUN))]
