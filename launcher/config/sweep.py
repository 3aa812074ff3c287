"""What the elements of a sweep owe each other."""

import re

from launcher.config.launch import Launch
from launcher.run.plan import Plan
from launcher.util.errors import UsageError

_LEARNING_RATE = re.compile(r"(^|[._-])(b?lr\d*|learning[_-]?rate)($|[._-])", re.IGNORECASE)
_FOR_THE_WHOLE_SWEEP = ("executor", "dry_run", "wait", "detach")


def settle(launch: Launch) -> None:
    for key in launch.plans[0].swept.keys() & set(_FOR_THE_WHOLE_SWEEP):
        raise UsageError(f"{key} holds for the whole sweep, and cannot be swept.")
    for plan in launch.plans:
        plan.limits.bytes //= len(launch.plans)
    for rate in {protect_rate(plan) for plan in launch.plans} - {None}:
        launch.notes.append(
            f"The sweep is over {rate}, so no remedy will cut the learning rate. "
            "policy.allow=[lr_scale] allows it."
        )


def protect_rate(plan: Plan) -> str | None:
    """A cut would turn one element of a learning-rate sweep into its neighbour. Returns the swept key."""
    key = next(filter(_LEARNING_RATE.search, plan.swept), None)
    if key is None or "lr_scale" in plan.policy.allow:
        return None
    plan.policy.forbid = list(dict.fromkeys([*plan.policy.forbid, "lr_scale"]))
    return key
