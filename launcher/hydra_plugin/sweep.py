"""Launches the jobs that a sweeper hands over, and gives it their results."""

import dataclasses
import pickle
import shlex
import signal
import sys
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, configure_log, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from launcher.cli.run import execute
from launcher.config.launch import Launch
from launcher.hydra_plugin import application, batch, frozen_job, job_config, keys, outcomes
from launcher.hydra_plugin.frozen_job import FrozenJob
from launcher.report.narration import short
from launcher.run.hydra_job import JOB_KEY
from launcher.run.plan import Plan
from launcher.run.states import ACTIVE
from launcher.run.status_check import survey
from launcher.util.errors import UsageError
from launcher.util.signals import restoring_handlers
from launcher.util.terminal import say


@dataclasses.dataclass
class Element:
    """One job of the sweep, ready to be launched."""

    job: FrozenJob
    file: Path
    launch: Launch
    result: JobReturn

    @property
    def plan(self) -> Plan:
        return self.launch.plans[0]


class Sweep:
    """One multirun. A sweeper such as Optuna hands over its jobs in several batches."""

    def __init__(self, context: HydraContext, function: TaskFunction, config: DictConfig) -> None:
        self._context, self._function, self._config = context, function, config
        typed: Any = OmegaConf.to_container(config.hydra.overrides)
        self._application = application.find([*typed["task"], *typed["hydra"]])
        parsed = OverridesParser.create().parse_overrides(typed["task"])
        self._fixed = {each.key_or_group for each in parsed if not each.is_sweep_override()}
        self._trial_folders: set[str] = set()
        self._notes: set[str] = set()
        self._is_stopped = False

    def run(self, jobs: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        if self._is_stopped:
            say("A run of the sweep was cancelled, so no further jobs are launched.")
            raise SystemExit(128 + signal.SIGTERM)
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        # A second apart, as jobs that name a file by the time would be if they ran in turn.
        now = datetime.now()
        try:
            application.check_is_no_job()
            elements = [
                self._element(list(overrides), first_number + index, now + timedelta(seconds=index))
                for index, overrides in enumerate(jobs)
            ]
            return self._launch(elements) if elements else []
        except UsageError as error:
            print(f"launch: {error}", file=sys.stderr)
            raise SystemExit(2) from None

    def _element(self, overrides: list[str], number: int, now: datetime) -> Element:
        config = self._context.config_loader.load_sweep_config(self._config, overrides)
        settled = job_config.settle(config, number, self._trial_folders)
        if not batch.is_grid(self._config.hydra):  # a search may draw the same values again
            self._trial_folders.add(settled.output_dir)
        job = FrozenJob(config, self._context, now, frozen_job.function_name(self._function), sys.argv[1:])
        if not self._application.is_script:
            job.function, job.singletons = self._function, Singleton.get_state()
        words = [*self._application.words, *overrides]
        name = frozen_job.file_name(words, settled.output_dir)
        words.append(f"{JOB_KEY}={{run_dir}}/{name}")
        places = {"run_dir": settled.output_dir, "cwd": self._application.cwd}
        launch = keys.launch_of(settled.keys, config.hydra.job.name, places, words)
        values = (word.lstrip("+~").partition("=") for word in overrides)
        (plan,) = launch.plans
        plan.swept = {key: value for key, _, value in values if key.partition("@")[0] not in self._fixed}
        plan.works_in_run_dir = settled.result.working_dir == plan.run_dir
        return Element(job, Path(settled.output_dir, name), launch, settled.result)

    def _launch(self, elements: list[Element]) -> list[JobReturn]:
        launch = batch.join([element.launch for element in elements], self._config.hydra)
        launch.notes = [note for note in launch.notes if note not in self._notes]
        self._notes.update(launch.notes)
        for element in () if launch.dry_run else elements:
            _save(element)
        with restoring_handlers():
            code = execute(launch)
        if launch.dry_run:
            raise SystemExit(code)
        if not launch.wait:
            if not launch.detach:
                say(f"`launch status {shlex.quote(short(launch.root))}` shows the runs.")
            return [outcomes.not_waited_for(element.result) for element in elements]
        statuses = {status.folder.path: status for status in survey(plan.folder for plan in launch.plans)}
        states = {status.state for status in statuses.values()}
        if code == 128 + signal.SIGINT or (code > 128 and not states.isdisjoint(ACTIVE)):
            raise SystemExit(code)
        # The sweeper still gets this batch, so that it can record the trials that did finish.
        self._is_stopped = "cancelled" in states
        return [
            outcomes.of_run(each.result, each.plan, statuses.get(each.plan.folder.path)) for each in elements
        ]


def _save(element: Element) -> None:
    try:
        if not element.file.exists():  # from before a requeue, it stays frozen
            element.job.save(element.file)
    except OSError as error:
        raise UsageError(f"Cannot write to {short(element.file.parent)}: {error.strerror}.") from error
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"The job cannot be frozen, as a part of it cannot be pickled: {error}") from error
