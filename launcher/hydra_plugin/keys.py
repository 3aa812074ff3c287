"""Turns a job's `hydra.launcher.*` keys into the launch that `launch` would make of them."""

import sys
from collections.abc import Iterator
from typing import Any

from launcher.config.compose import compose
from launcher.config.launch import Launch
from launcher.config.overrides import spell
from launcher.hydra_plugin.job_config import escaped
from launcher.run.hydra_job import UNDER_TORCHRUN
from launcher.slurm import allocation
from launcher.util.errors import UsageError

_HYDRAS_OWN = {"run_dir": "hydra.sweep.dir and hydra.sweep.subdir", "cwd": "hydra.job.chdir"}


def launch_of(keys: dict[str, Any], name: str, places: dict[str, str], words: list[str]) -> Launch:
    """The launch of one job, where `words` follow `python`, and `places` are its `run_dir` and `cwd`.

    The application runs once, as it does under Hydra's own launchers, unless the keys ask for ranks.
    """
    given = {key: value for key, value in keys.items() if key != "_target_" and value is not None}
    for key in given.keys() & _HYDRAS_OWN.keys():
        raise UsageError(f"hydra.launcher.{key} cannot be set. Use {_HYDRAS_OWN[key]}.")
    defaults = {"name": name, "python": sys.executable, "wait": True}
    defaults |= {"nodes": 1} if allocation.job_id() else {}
    defaults |= {"env.PYTHONOPTIMIZE": sys.flags.optimize} if sys.flags.optimize else {}
    given = defaults | given | places
    launch = _compose(given, ["python", *words])
    plan = launch.plans[0]
    if plan.recipe.command:
        raise UsageError(f"The recipe {plan.recipe.name} has a command, so it is not for this application.")
    nproc = plan.source.settings.get("nproc")
    if nproc is None and plan.nodes == 1:
        return launch
    if nproc in (None, "auto"):  # torchrun's own default would be 1
        given["nproc"] = "gpu" if plan.nproc > 1 or plan.slurm.asks_for_gpus else 1
    return _compose(given, ["python", *UNDER_TORCHRUN, *words])


def _compose(keys: dict[str, Any], command: list[str]) -> Launch:
    launch = compose([*_overrides(keys), "--", *command])
    assert launch
    return launch


def _overrides(keys: dict[str, Any], stem: str = "") -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, dict) and value:
            yield from _overrides(value, f"{stem}{key}.")
        else:
            yield f"{'+' * (stem == 'vars.')}{stem}{key}={spell(_literal(value))}"


def _literal(value: Any) -> Any:
    """`value` as text that our own interpolation leaves alone, since Hydra has resolved it already."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else escaped(str(value))
