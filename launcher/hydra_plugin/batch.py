"""Joins the launches of a batch's jobs into one, under the rules that hold for a whole sweep."""

import dataclasses
import os
from collections import Counter

from omegaconf import DictConfig

from launcher.config.launch import Launch, forbid_rate_cut
from launcher.report.narration import short
from launcher.util.errors import UsageError

_UNCUT_RATE = "In a search, no remedy cuts the learning rate. policy.allow=[lr_scale] allows it."
_FIRST_FAILURE_ENDS = (
    "A trial that gives up, as when it diverges, ends the search. "
    "With hydra.sweeper.max_failure_rate=1 it would go on."
)


def is_grid(hydra: DictConfig) -> bool:
    """Whether the sweeper is Hydra's own. Any other is taken for a search, which reads the jobs' values."""
    return hydra.sweeper._target_.endswith(".BasicSweeper")


def join(launches: list[Launch], hydra: DictConfig) -> Launch:
    """`hydra` is that node of the sweep's configuration."""
    plans = [plan for launch in launches for plan in launch.plans]
    folders = Counter(plan.run_dir for plan in plans)
    folder, count = folders.most_common(1)[0]
    if count > 1:
        raise UsageError(
            f"{count} jobs have the output folder {short(folder)}, and each needs its own. "
            "Put ${hydra.job.num} into hydra.sweep.subdir."
        )
    if len({plan.executor for plan in plans}) > 1:
        raise UsageError("hydra.launcher.executor holds for the whole sweep, and cannot differ by job.")
    root = os.path.commonpath([os.path.abspath(hydra.sweep.dir), *folders])
    launch = dataclasses.replace(launches[0], plans=plans, root=root, sweep=True, notes=[])
    launch.wait = launch.wait and not launch.detach
    launch.detach = not launch.wait and plans[0].executor == "local"
    if not launch.wait:
        _check_need_not_wait(launch, hydra)
    launch.apply_sweep_rules()
    if not is_grid(hydra):
        _apply_search_rules(launch, hydra.sweeper)
    launch.notes = [note.replace(" policy.allow", " hydra.launcher.policy.allow") for note in launch.notes]
    return launch


def _check_need_not_wait(launch: Launch, hydra: DictConfig) -> None:
    if not is_grid(hydra):
        raise UsageError("hydra.launcher.wait=false is for a grid: this sweeper needs the jobs' values.")
    if launch.detach and hydra.sweeper.max_batch_size:
        raise UsageError(
            "With hydra.launcher.wait=false, all batches would run at once. "
            "Set hydra.launcher.parallel in place of hydra.sweeper.max_batch_size."
        )


def _apply_search_rules(launch: Launch, sweeper: DictConfig) -> None:
    """A search would recommend the values of a trial that only a lower learning rate had rescued."""
    protected = [plan for plan in launch.plans if forbid_rate_cut(plan)]
    if protected and not launch.notes:  # or the note on a swept rate has said it
        launch.notes.append(_UNCUT_RATE)
    if sweeper.get("max_failure_rate") == 0:
        launch.notes.append(_FIRST_FAILURE_ENDS)
