"""Keeps the steps of a fast-forward from experiment trackers, which have had them once."""

from __future__ import annotations

import re
import sys
from types import FunctionType
from typing import Any

from ..imports import after_import
from ..patching import Patches

TRACKERS = ("wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "aim", "clearml", "neptune")
_CLASSES = re.compile(r"\w*Run|\w*Experiment|MlflowClient|EventFileWriter|Logger")
_LOGS = re.compile(r"log(_\w+)?|report_\w+|track|add_event|alert")


def silence(patches: Patches) -> None:
    for package in TRACKERS:
        after_import(package, lambda module: _silence(module, patches))


def _silence(package: Any, patches: Patches) -> None:
    prefix = f"{package.__name__}."
    modules = [each for name, each in list(sys.modules.items()) if f"{name}.".startswith(prefix) and each]
    named = (item for each in modules for item in list(object.__getattribute__(each, "__dict__").items()))
    classes = {item for name, item in named if issubclass(type(item), type) and _CLASSES.fullmatch(name)}
    for owner in (package, *(each for each in classes if f"{each.__module__}.".startswith(prefix))):
        for name, item in list(vars(owner).items()):
            if _LOGS.fullmatch(name) and (callable(item) if owner is package else type(item) is FunctionType):
                patches.add(owner, name, lambda *_, **__: None)
    patches.spread()
