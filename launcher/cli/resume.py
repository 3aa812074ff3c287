"""`launch resume`: continue runs that did not finish, with their remedies and a fresh budget."""

import argparse
import os

from launcher.cli.requeued_script import is_requeued
from launcher.cli.run import execute
from launcher.config.compose import recompose
from launcher.config.launch import Launch
from launcher.config.settings import CALL_KEYS
from launcher.report.lost_runs import announce
from launcher.report.narration import short
from launcher.report.overview import tally
from launcher.run.plan import Plan, load_plan, relocated
from launcher.run.states import ACTIVE, RESUMABLE
from launcher.run.status_check import Status, survey_under
from launcher.shared.paths import RunFolder, is_copy
from launcher.supervisor.checkpoints import rollback_steps
from launcher.util.errors import UsageError
from launcher.util.terminal import say
from launcher.util.units import counted


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launch resume", description="Continue a failed, lost or stopped run, or those of a sweep."
    )
    parser.add_argument("dir", metavar="DIR")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--step", type=int, metavar="N", help="take any ended run back to this step first")
    if "--" in argv:
        raise UsageError("A resumed run keeps its command. To change it, launch into the same run_dir.")
    options = parser.parse_intermixed_args(argv)
    root = os.path.abspath(options.dir)
    call_options, overrides = _split(options.overrides)
    statuses = announce(_one_run_or_sweep(root))
    states = RESUMABLE if options.step is None else (*RESUMABLE, "succeeded")
    chosen = [status for status in statuses if status.state in states or is_requeued(status.run)]
    if not chosen:
        if any(status.state in ACTIVE for status in statuses):
            raise UsageError(f"There is nothing to resume in {short(root)} yet: {tally(statuses)}.")
        say(f"{short(root)} has finished already. --step N takes it back to a step.")
        return 0

    plans = [recompose(_load_relocated(status.folder), overrides) for status in chosen]
    if len({plan.executor for plan in plans}) > 1:
        raise UsageError("These runs have different executors. Choose one, as in executor=local.")
    sweep = str(chosen[0].folder.path) != root
    notes = [f"Resuming {len(chosen)} of {counted(len(statuses), 'run')}: {tally(chosen)}."] if sweep else []
    if options.step is not None:
        notes += [_rollback_note(plan, options.step) for plan in plans]
    return execute(Launch(plans, root, sweep, resumes=True, rewind=options.step, notes=notes, **call_options))


def _rollback_note(plan: Plan, step: int) -> str:
    """Say which checkpoint `--step` will go back to. If there is none, refuse before any file is moved."""
    if step < 0:
        raise UsageError("--step must be 0 or more.")
    steps, name = rollback_steps(plan), short(plan.run_dir)
    earlier = [each for each in steps if each <= step]
    if earlier or not step:
        target = f"its checkpoint of step {earlier[-1]:,}" if earlier else "the beginning"
        return f"{name} goes back to {target}."
    has = f"The oldest is of step {steps[0]:,}" if steps else "It has none"
    raise UsageError(f"{name} has no checkpoint from step {step:,} or before. {has}; --step 0 starts again.")


def _load_relocated(folder: RunFolder) -> Plan:
    """Load the plan, and update its paths if the folder has been moved. A copy of a run is refused."""
    plan = load_plan(folder.path)
    if is_copy(plan.run_dir, str(folder.path)):
        raise UsageError(
            f"{short(folder.path)} is a copy of {plan.run_dir}, whose files its command may write. "
            "Resume the original, or launch a command of its own into the copy."
        )
    return (
        plan if os.path.realpath(plan.run_dir) == os.path.realpath(folder.path) else relocated(plan, folder)
    )


def _split(words: list[str]) -> tuple[dict[str, bool], list[str]]:
    """Separate the `CALL_KEYS` from the overrides that change the plan."""
    call_options, overrides = {}, []
    for word in words:
        key, _, value = word.partition("=")
        if key not in CALL_KEYS:
            overrides.append(word)
        elif value.lower() in ("true", "false"):
            call_options[key] = value.lower() == "true"
        else:
            raise UsageError(f"{key} is true or false, not {value!r}.")
    return call_options, overrides


def _one_run_or_sweep(root: str) -> list[Status]:
    """The runs under `root`, if they are one run or one sweep.

    Otherwise `launch resume runs` would restart every run that ever failed.
    """
    statuses = survey_under(root)
    if str(statuses[0].folder.path) == root:
        return statuses[:1]
    elements = all(status.run.opened and status.run.opened.swept for status in statuses)
    is_flat = len({status.folder.path.parent for status in statuses}) == 1
    is_hydras = os.path.exists(os.path.join(root, "multirun.yaml"))  # its jobs' folders may be nested
    if len(statuses) > 1 and not (is_hydras or (elements and is_flat)):
        example = short(statuses[-1].folder.path)
        raise UsageError(f"{short(root)} holds runs that are not one sweep. Name one, such as {example}.")
    return statuses
