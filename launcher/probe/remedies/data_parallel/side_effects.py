"""Keeps the ranks above 0 from having any effect: their files, tracker calls and printing go nowhere."""

from __future__ import annotations

import atexit
import os
import shutil
import sys
import tempfile
from typing import TYPE_CHECKING, Any, Callable

from ...patching import around_everywhere
from ...shadow import Shadow

if TYPE_CHECKING:
    from ...core import Probe

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


def disable(probe: Probe) -> None:
    """Redirect this rank's writes to its shadow folder, and silence its trackers and stdout."""
    root = os.path.join(probe.settings.run_dir, "shadow", str(probe.rank))
    # Sockets and compilers need real temporary files, while the script's outputs may lie in /tmp too.
    scratch = tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="rank-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    shadow = Shadow(root, [str(probe.folder.path), scratch])
    shadow.empty()  # a killed attempt may have left files there
    atexit.register(shadow.empty)

    _silence_trackers(probe, root)
    sys.stdout.flush()
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    shadow.install()


def _silence_trackers(probe: Probe, root: str) -> None:
    """TensorBoard needs nothing here: it writes through Python's `open`."""

    def disabled(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return init(*args, **{**kwargs, "mode": "disabled"})

    def on_wandb(wandb: Any) -> None:
        around_everywhere(wandb, "init", disabled)

    def on_mlflow(mlflow: Any) -> None:
        around_everywhere(mlflow, "set_tracking_uri", lambda *_, **__: None)

    os.environ.update(TRACKERS_OFF, MLFLOW_TRACKING_URI=f"file://{root}/mlruns")
    os.environ.pop("MLFLOW_RUN_ID", None)
    probe.after_import("wandb", on_wandb)
    probe.after_import("mlflow", on_mlflow)
