"""The environment variables that tie a run's attempts together in Weights & Biases and TensorBoard."""

import hashlib
import os

from launcher.run.plan import Plan
from launcher.run.records import Opened
from launcher.run.replay import Run
from launcher.shared.variables import HISTORY_VARIABLE, WANDB_VARIABLE

REWINDS = ("rollback", "previous_checkpoint")


def environment(plan: Plan, run: Run) -> dict[str, str]:
    """The next attempt's variables. W&B drops steps that it has seen, so a rollback opens a new W&B run."""

    def users_own(name: str) -> bool:
        return name in (*os.environ, *plan.env, *plan.unset) or any(name in line for line in plan.setup)

    # The time tells this run from an earlier one in a folder of the same name.
    birth = run.records[0].time if run.records else 0
    identity = hashlib.sha256(ascii((plan.run_dir, birth)).encode()).hexdigest()[:10]
    branch = sum(attempt.decision.action in REWINDS for attempt in run.attempts if attempt.decision)
    branch += sum(isinstance(record, Opened) and record.rewind is not None for record in run.records)
    variables = {"WANDB_RUN_GROUP": f"{plan.name[:48]}-{identity}"}
    if not any(map(users_own, ("WANDB_RUN_ID", "WANDB_SWEEP_ID"))):
        variables |= dict.fromkeys(("WANDB_RUN_ID", WANDB_VARIABLE), f"{identity}-{branch}")
        variables["WANDB_RESUME"] = "allow"
    ours = {name: value for name, value in variables.items() if name == WANDB_VARIABLE or not users_own(name)}
    earlier_launches = sum(attempt.launch < run.launch for attempt in run.attempts)
    return ours | {HISTORY_VARIABLE: f"{max(1, run.first_attempt)},{earlier_launches + 1}"}
