"""Settles what must be known of a job's configuration before it runs."""

import copy
import os
from dataclasses import dataclass
from typing import Any, cast

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from omegaconf import DictConfig, OmegaConf, open_dict, read_write


@dataclass
class Settled:
    output_dir: str  # absolute
    keys: dict[str, Any]  # `hydra.launcher.*`, resolved
    result: JobReturn  # as yet without a status or a value


def settle(config: DictConfig, number: int, taken: set[str]) -> Settled:
    """Give the job its number, and fix its output folder in `config`, so that every attempt has the same.

    If that folder is among those `taken`, the number is added to its name.
    """
    with open_dict(config):
        config.hydra.job.id = config.hydra.job.num = number
    current = HydraConfig.instance()
    before = current.cfg
    try:
        current.set_config(config)  # for `${hydra:…}`
        sweep = config.hydra.sweep
        parts = {key: str(sweep[key]) for key in ("dir", "subdir")}
        if os.path.abspath(os.path.join(*parts.values())) in taken:
            parts["subdir"] += f"_{number}"
        output_dir = os.path.abspath(os.path.join(*parts.values()))
        with read_write(config.hydra):
            sweep.update({key: escaped(part) for key, part in parts.items()})
            config.hydra.runtime.output_dir = escaped(output_dir)
        current.set_config(config)
        keys = cast(dict[str, Any], OmegaConf.to_container(config.hydra.launcher, resolve=True))
        return Settled(output_dir, keys, _result(config, copy.deepcopy(current.cfg), output_dir))
    finally:
        current.cfg = before


def escaped(text: str) -> str:
    """`text` as a value in which no interpolation is seen."""
    return text.replace("${", r"\${")


def _result(config: DictConfig, hydra_config: Any, output_dir: str) -> JobReturn:
    task_config = copy.deepcopy(config)
    with read_write(task_config), open_dict(task_config):
        del task_config["hydra"]
    job = config.hydra.job
    changes_folder = not version.base_at_least("1.2") if job.chdir is None else job.chdir
    overrides = cast(list[str], OmegaConf.to_container(config.hydra.overrides.task))
    return JobReturn(
        overrides, task_config, hydra_config, output_dir if changes_folder else os.getcwd(), job.name
    )
