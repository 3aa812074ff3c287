"""What the policy can decide to do after a failure."""

from typing import Literal, get_args

RungAction = Literal[
    "restart",  # from the newest checkpoint
    "rollback",  # to a checkpoint from before a divergence
    "previous_checkpoint",  # as the newest one cannot be loaded
    "wait_for_space",
    "requeue",
    "exclude_node",  # a requeue without the node at fault
]
Action = Literal[RungAction, "stop"]

ACTIONS: tuple[RungAction, ...] = get_args(RungAction)  # those that a ladder may name
