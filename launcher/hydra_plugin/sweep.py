"""Launches the jobs that a sweeper hands over, and gives it their results."""

import dataclasses
import os
import pickle
import shlex
import signal
import sys
from collections import Counter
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
from launcher.config.launch import Launch, forbid_rate_cut
from launcher.hydra_plugin import application, frozen_job, job_config, keys, outcomes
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
        self._is_grid = config.hydra.sweeper._target_.endswith(".BasicSweeper")
        self._folders: Counter[str] = Counter()
        self._notes: set[str] = set()
        self._is_stopped = False

    def run(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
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
                for index, overrides in enumerate(batch)
            ]
            return self._launch(elements) if elements else []
        except UsageError as error:
            print(f"launch: {error}", file=sys.stderr)
            raise SystemExit(2) from None

    def _element(self, overrides: list[str], number: int, now: datetime) -> Element:
        config = self._context.config_loader.load_sweep_config(self._config, overrides)
        settled = job_config.settle(config, number)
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
        launch = self._combined(elements)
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

    def _combined(self, elements: list[Element]) -> Launch:
        plans = [element.plan for element in elements]
        self._folders.update(plan.run_dir for plan in plans)
        folder, count = self._folders.most_common(1)[0]
        if count > 1:
            raise UsageError(
                f"{count} jobs have the output folder {short(folder)}, and each needs its own. "
                "Put ${hydra.job.num} into hydra.sweep.subdir."
            )
        if len({plan.executor for plan in plans}) > 1:
            raise UsageError("hydra.launcher.executor holds for the whole sweep, and cannot differ by job.")
        root = os.path.commonpath([os.path.abspath(self._config.hydra.sweep.dir), *self._folders])
        launch = dataclasses.replace(elements[0].launch, plans=plans, root=root, sweep=True, notes=[])
        launch.wait = launch.wait and not launch.detach
        launch.detach = not launch.wait and plans[0].executor == "local"
        if not launch.wait:
            self._check_need_not_wait(launch)
        launch.apply_sweep_rules()
        if not self._is_grid:
            _apply_search_rules(launch, self._config.hydra.sweeper)
        notes = (note.replace(" policy.allow", " hydra.launcher.policy.allow") for note in launch.notes)
        launch.notes = [note for note in notes if note not in self._notes]
        self._notes.update(launch.notes)
        return launch

    def _check_need_not_wait(self, launch: Launch) -> None:
        if not self._is_grid:
            raise UsageError("hydra.launcher.wait=false is for a grid: this sweeper needs the jobs' values.")
        if launch.detach and self._config.hydra.sweeper.max_batch_size:
            raise UsageError(
                "With hydra.launcher.wait=false, all batches would run at once. "
                "Set hydra.launcher.parallel in place of hydra.sweeper.max_batch_size."
            )


def _apply_search_rules(launch: Launch, sweeper: DictConfig) -> None:
    """A search would recommend the values of a trial that only a lower learning rate had rescued."""
    protected = [plan for plan in launch.plans if forbid_rate_cut(plan)]
    if protected and not launch.notes:  # or the note on a swept rate has said it
        launch.notes.append(
            "In a search, no remedy cuts the learning rate. policy.allow=[lr_scale] allows it."
        )
    if sweeper.get("max_failure_rate") == 0:
        launch.notes.append(
            "A trial that gives up, as when it diverges, ends the search. "
            "With hydra.sweeper.max_failure_rate=1 it would go on."
        )


def _save(element: Element) -> None:
    try:
        if not element.file.exists():  # from before a requeue, it stays frozen
            element.job.save(element.file)
    except OSError as error:
        raise UsageError(f"Cannot write to {short(element.file.parent)}: {error.strerror}.") from error
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"The job cannot be frozen, as a part of it cannot be pickled: {error}") from error
