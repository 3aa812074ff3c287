"""One call of `launch`: the plans of its runs, and the rules that hold across a sweep."""

import re
from dataclasses import dataclass, field

from launcher.run.plan import Plan

_LEARNING_RATE = re.compile(r"(^|[._-])(b?lr\d*|learning[_-]?rate)($|[._-])", re.IGNORECASE)


@dataclass
class Launch:
    """The runs that one call asks for, and how to start them."""

    plans: list[Plan]
    root: str  # the sweep's folder, or the run's
    sweep: bool = False
    dry_run: bool = False
    wait: bool = False
    detach: bool = False
    resumes: bool = False  # from `launch resume`: each run stays the same experiment, even if keys change
    rewind: int | None = None  # the step that a resumed run is to go back to
    notes: list[str] = field(default_factory=list)  # to print before the start

    def apply_sweep_rules(self) -> None:
        """Share out `limits.bytes`, and protect a swept learning rate."""
        for plan in self.plans:
            plan.limits.bytes //= len(self.plans)
        for rate in {protect_swept_rate(plan) for plan in self.plans} - {None}:
            self.notes.append(
                f"The sweep is over {rate}, so no remedy will cut the learning rate. "
                "policy.allow=[lr_scale] allows it."
            )


def protect_swept_rate(plan: Plan) -> str | None:
    """Forbid the remedy `lr_scale` if the learning rate is swept, and return the swept key.

    Cutting the rate would turn one element of such a sweep into a copy of its neighbour.
    """
    key = next(filter(_LEARNING_RATE.search, plan.swept), None)
    return key if key and forbid_rate_cut(plan) else None


def forbid_rate_cut(plan: Plan) -> bool:
    """Forbid `lr_scale`, unless the user has allowed it. Returns whether it is forbidden."""
    if "lr_scale" in plan.policy.allow:
        return False
    plan.policy.forbid = list(dict.fromkeys([*plan.policy.forbid, "lr_scale"]))
    return True
