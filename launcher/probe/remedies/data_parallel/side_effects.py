"""Keeps the ranks above 0 from having any effect: their files, tracker calls and printing go nowhere."""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import shutil
import sys
import tempfile
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ...patching import around_everywhere
from .shadow import Shadow

if TYPE_CHECKING:
    from ...core import Probe

# Caches are made to be shared between processes, and native code that reads them would miss the shadow.
CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
SHARED = ("/dev", "/proc", "/sys", "~/.cache", "~/.triton")
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


class Native(NamedTuple):
    """A function that opens a path in native code, where the patches of Python's file functions miss it."""

    module: str
    name: str
    position: int
    keyword: str
    writes: bool


NATIVE = (
    Native("torch", "save", 1, "f", True),
    Native("torch", "load", 0, "f", False),
    Native("torch.jit", "save", 1, "f", True),
    Native("safetensors.torch", "save_file", 1, "filename", True),
    Native("safetensors.torch", "load_file", 0, "filename", False),
    Native("cv2", "imwrite", 0, "filename", True),
)


def disable(probe: Probe) -> None:
    """Redirect this rank's writes to its shadow folder, and silence its trackers and stdout."""
    root = os.path.join(probe.settings.run_dir, "shadow", str(probe.rank))
    # Sockets and compilers need real temporary files, while the script's outputs may lie in /tmp too.
    scratch = tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="rank-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    caches = [os.environ[name] for name in CACHE_VARIABLES if os.environ.get(name)]
    shadow = Shadow(root, [str(probe.folder.path), scratch, *caches, *map(os.path.expanduser, SHARED)])
    shadow.empty()  # a killed attempt may have left files there
    atexit.register(shadow.empty)

    for native in NATIVE:
        probe.after_import(native.module, functools.partial(_divert, shadow, native))
    _silence_trackers(probe, root)
    sys.stdout.flush()
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    shadow.install()


def _divert(shadow: Shadow, native: Native, module: Any) -> None:
    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = args[native.position] if len(args) > native.position else kwargs.get(native.keyword)
        path = shadow.to_write(given) if native.writes else shadow.to_read(given)
        if len(args) > native.position:
            args = (*args[: native.position], path, *args[native.position + 1 :])
        else:
            kwargs[native.keyword] = path
        # What lies in the shadow is no checkpoint of the run, so it bypasses the probe's own wrappers.
        hidden = native.writes or str(getattr(path, "name", path)).startswith(shadow.root)
        return (inspect.unwrap(original) if hidden else original)(*args, **kwargs)

    around_everywhere(module, native.name, shadow.outermost(call))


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
