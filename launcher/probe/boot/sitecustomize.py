"""Starts the probe in every Python process that has this folder on its path.

Most of those are helpers that never import torch, so nothing else is loaded until it is needed.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module, machinery

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
# The trainer may have a `launcher` of its own, and its environment need not have ours.
_PACKAGE = "_launcher"


def _start() -> None:
    try:
        if _PACKAGE not in sys.modules:
            package = type(sys)(_PACKAGE)
            package.__path__ = [os.path.dirname(os.path.dirname(_HERE))]
            sys.modules[_PACKAGE] = package
        if not os.environ.get("LAUNCHER_ATTEMPT"):
            return

        def activate(_torch: Any = None) -> None:
            try:
                import_module(f"{_PACKAGE}.probe.install").activate()
            except Exception as error:
                _warn(error)

        owner = os.environ.get("LAUNCHER_OWNER", f":{os.getpid()}")  # it is ourselves after an exec
        is_rank = "RANK" in os.environ and "LOCAL_RANK" in os.environ and owner.endswith(f":{os.getpid()}")
        # Warm restarts need to know what the command's own process does before it imports torch.
        if is_rank or os.environ.get("LAUNCHER_WARM", "").startswith("command:"):
            activate()
        else:
            import_module(f"{_PACKAGE}.probe.imports").after_import("torch", activate)
    except Exception as error:
        _warn(error)


def _warn(error: Exception) -> None:
    print(
        f"[launch] warning: the probe did not start, so this process is not watched: {error!r}",
        file=sys.stderr,
    )


def _run_the_sites_own() -> None:
    """Python imports one `sitecustomize`, and ours hides any other."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    ours = os.path.join("probe", "boot")
    spec = machinery.PathFinder.find_spec("sitecustomize", [f for f in folders if not f.endswith(ours)])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
    _run_the_sites_own()
