"""One check from start to end: the sandboxes, the rehearsals in them, and the judgement."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from launcher.check import judgement
from launcher.check.findings import Findings
from launcher.check.observations import Confinement, Observations
from launcher.check.rehearsal import Timing, rehearse
from launcher.check.sandbox import Sandbox, Tell
from launcher.check.stand_in import StandIn
from launcher.config import preflight
from launcher.config.launch import Launch
from launcher.run.plan import Plan
from launcher.run.redaction import Redactor
from launcher.shared.rehearsal import MIRROR
from launcher.util.errors import UsageError
from launcher.util.terminal import say

FEWEST_STEPS = 3  # that can be interrupted: one before the cue, one for the autosave, and one to go on with


def patience(limit: float) -> float:
    """The seconds of training in which to wait for a checkpoint: 15 of three minutes, a third of many."""
    return max(limit / 12, limit / 3 - 45)


def check(stand_in: StandIn, sandbox: Sandbox[Observations]) -> Findings:
    plan = stand_in.plan
    timing = Timing(sandbox.deadline, patience(sandbox.deadline - time.monotonic()))

    def shown(text: str) -> str:
        """With the user's own paths, and without secrets."""
        return Redactor(plan).text(
            text.replace(f"{sandbox.scratch}/{MIRROR}/", "/").replace(plan.run_dir, "{run_dir}")
        )

    def work(timing: Timing, plan: Plan, confinement: Confinement, tell: Tell) -> Observations:
        needs = replace(plan.recipe.needs, disk=None)  # which is for the whole run
        try:  # in here, since it imports the trainer's modules
            preflight.check(Launch([replace(plan, recipe=replace(plan.recipe, needs=needs))], plan.run_dir))
        except UsageError as error:
            raise UsageError(shown(str(error))) from error
        return rehearse(plan, confinement, timing, lambda text: tell(shown(text)))

    seen = sandbox.run(plan, partial(work, timing))
    if seen.has_finished and not seen.poisoned and seen.steps >= FEWEST_STEPS:
        say(f"it ends after {seen.steps:,} steps; starting afresh, to interrupt it sooner")
        seen = sandbox.run(plan, partial(work, replace(timing, latest_step=seen.steps // 3)))

    def every_text(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: every_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(every_text, value))
        return shown(value) if isinstance(value, str) else value

    return msgspec.convert(every_text(msgspec.to_builtins(judgement.judge(seen, stand_in))), Findings)
