"""The command lines to suggest, where the user's own would not make one training."""

import shlex

from launcher.run.plan import Plan
from launcher.run.redaction import Redactor


def as_typed(plan: Plan) -> str:
    return _line(plan, plan.source.command)


def from_word(plan: Plan, index: int) -> str:
    return _line(plan, plan.command[index:])


def with_srun(plan: Plan) -> str:
    """The line that runs the plan's command once in each task of srun."""
    return _line(plan, ["srun", *plan.source.command])


def other_ways(plan: Plan) -> str:
    """What to write in place of a command that would train on each node by itself."""
    words = plan.source.command
    script = next((words[index:] for index, word in enumerate(words) if word.endswith(".py")), ["SCRIPT.py"])
    return (
        "If the script can run under torchrun, as those for accelerate, DeepSpeed and Lightning can, write "
        f"`{_line(plan, script)}`. If it reads SLURM_PROCID, or the nodes are meant to work apart, write "
        f"`{with_srun(plan)}`. A command that starts the ranks itself needs {{node_rank}}, {{master_addr}} "
        "and {port} among its options."
    )


def _line(plan: Plan, command: list[str]) -> str:
    return shlex.join(Redactor(plan).arguments(["launch", *plan.overrides, "--", *command]))
