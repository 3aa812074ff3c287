"""Runs a frozen job in a rank, in place of the configuration that `@hydra.main` would compose."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, run_job, setup_globals
from hydra.errors import CompactHydraException, HydraException
from hydra.types import TaskFunction
from omegaconf import OmegaConf, read_write

from launcher.config import hydra_private
from launcher.hydra_plugin import frozen_job, returned
from launcher.hydra_plugin.frozen_job import FrozenJob
from launcher.hydra_plugin.job_config import escaped
from launcher.run.hydra_job import is_marker
from launcher.shared.paths import AttemptFolder
from launcher.shared.variables import ATTEMPT_VARIABLE


@dataclass
class Job:
    """The job of this process."""

    frozen: FrozenJob
    output_dir: Path

    def run(self, *, task_function: TaskFunction, overrides: list[str]) -> None:
        """Takes the arguments of `Hydra.run`, since the probe wraps both to add a guessed resume key."""
        config = self.frozen.config
        with suppress(FileNotFoundError):  # the project has been moved
            os.chdir(config.hydra.runtime.cwd)
        with read_write(config), read_write(config.hydra):
            hydra_private.apply_overrides(list(map(_parse, self._added(overrides))), config)
            config.hydra.runtime.output_dir = escaped(str(self.output_dir))
        JobRuntime().set("name", config.hydra.job.name)
        OmegaConf.register_new_resolver("now", self.frozen.now.strftime, use_cache=True, replace=True)
        is_first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK"))
        attempt = (
            AttemptFolder(Path(path)) if is_first and (path := os.environ.get(ATTEMPT_VARIABLE)) else None
        )
        if attempt:
            attempt.job_began.touch()
        result = run_job(task_function, config, "hydra.runtime.output_dir", None, self.frozen.context)
        value = result.return_value  # raises what the function raised
        if attempt:
            returned.store(value, attempt, shares_main=self.frozen.function is None)

    def _added(self, overrides: list[str]) -> list[str]:
        """What has been added since the submission, such as `resume_args`."""
        at = next(index for index, word in enumerate(overrides) if is_marker(word))
        return [word for word in overrides[at + 1 :] if word not in self.frozen.arguments]


def _parse(word: str) -> Override:
    parser = OverridesParser.create()
    try:
        return parser.parse_overrides([word])[0]
    except HydraException:  # a path such as epoch=3-step=80.ckpt
        key, _, value = word.partition("=")
        return parser.parse_overrides([f"{key}={QuotedString(value, Quote.single).with_quotes()}"])[0]


def _named_in(words: list[str]) -> Job:
    file = next(Path(word.partition("=")[2]) for word in words if is_marker(word))
    try:
        return Job(frozen_job.load(file), file.parent)
    except OSError as error:
        raise CompactHydraException(
            f"Cannot read the job's configuration {file}: {error.strerror}."
        ) from None


def _run_main(task_function: TaskFunction, overrides: list[str]) -> None:
    """An earlier `@hydra.main`, and all that follows the job's, are for the process that submitted it."""
    job = _named_in(overrides)
    if frozen_job.function_name(task_function) == job.frozen.function_name:
        job.run(task_function=task_function, overrides=overrides)
        sys.exit(0)


def take_over_main() -> None:
    hydra_private.replace_application_runner(_run_main)


def run_function(words: list[str]) -> None:
    """Run a job that has no script, from its pickled function."""
    job = _named_in(words)
    assert job.frozen.function
    Singleton.set_state(job.frozen.singletons)
    setup_globals()
    job.run(task_function=job.frozen.function, overrides=words)
