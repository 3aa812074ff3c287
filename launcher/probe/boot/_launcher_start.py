"""Activates the probe in a rank at once, and in any other process when it imports torch.

Most other processes are helpers that never import torch, so nothing more is loaded until it is needed.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module

_HERE = os.path.dirname(os.path.abspath(__file__))
# The trainer may have a `launcher` of its own, and its environment need not have ours.
_PACKAGE = "_launcher"


def start() -> None:
    try:
        if _PACKAGE not in sys.modules:
            package = type(sys)(_PACKAGE)
            package.__path__ = [os.path.dirname(os.path.dirname(_HERE))]
            sys.modules[_PACKAGE] = package
        if "LAUNCHER_CHECK" in os.environ:
            import_module(f"{_PACKAGE}.probe.rehearsal.guards").install()
        if not os.environ.get("LAUNCHER_ATTEMPT"):
            return
        os.environ.setdefault("LAUNCHER_SCRIPT", str(os.getpid()))
        owner = os.environ.get("LAUNCHER_OWNER", f":{os.getpid()}")  # after an exec, it names this process
        is_named = ("RANK" in os.environ and "LOCAL_RANK" in os.environ) or "LAUNCHER_TASKS" in os.environ
        is_rank = is_named and owner.endswith(f":{os.getpid()}")
        # Warm restarts need to know what the command's own process does before it imports torch.
        if is_rank or os.environ.get("LAUNCHER_WARM", "").startswith("command:"):
            _activate()
        else:
            after_import = import_module(f"{_PACKAGE}.probe.imports").after_import
            after_import("torch", _activate)
            for parser in ("argparse", "click", "typer"):  # Hydra imports argparse
                after_import(parser, _watch_parsers)
    except Exception as error:
        _warn(error)


def _activate(_torch: object = None) -> None:
    try:
        import_module(f"{_PACKAGE}.probe.install").activate()
    except Exception as error:
        _warn(error)


def _watch_parsers(_parser: object) -> None:
    """A script may parse its command line before it imports torch."""
    try:
        import_module(f"{_PACKAGE}.probe.resume.parsers").install()
    except Exception as error:
        _warn(error)


def _warn(error: Exception) -> None:
    print(
        f"[launch] warning: the probe did not start, so this process is not watched: {error!r}",
        file=sys.stderr,
    )
