"""Registers `hydra/launcher=launch`. The work is done in `launcher.hydra_plugin`.

Hydra imports this file in every application, so it imports nothing of ours until the plugin is used.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

# These are listed for `--cfg hydra` and tab completion. The node is open, so any other key needs no `+`.
_LISTED = ("executor", "nodes", "nproc", "parallel", "policy", "wait")
_KEYS = {"_target_": f"{__name__}.Launch", **dict.fromkeys(_LISTED)}
ConfigStore.instance().store(
    group="hydra/launcher", name="launch", node=DictConfig(_KEYS, flags={"struct": False}), provider="launch"
)


def _ours(name: str) -> ModuleType:
    try:
        return import_module(f"launcher.hydra_plugin.{name}")
    except ModuleNotFoundError as error:
        if error.name != "launcher.hydra_plugin":
            raise
        sys.exit(f"launch: {sys.modules['launcher'].__file__} hides the package `launcher`. Rename it.")


class Launch(Launcher):
    """Runs each job of a multirun as a supervised run."""

    def __init__(self, **_: Any) -> None:
        """The keys are read from each job's own configuration, as they may refer to swept values."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._sweep = _ours("sweep").Sweep(hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.run(job_overrides, initial_job_idx)


# This process is one of those jobs. Hydra looks for plugins before it composes anything.
if any(word.startswith("hydra.launcher.job=") for word in sys.argv):
    _ours("job").take_over_main()
