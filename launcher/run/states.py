"""The states of a run, as `launch status` shows them."""

from typing import Literal

State = Literal[
    "pending",  # in SLURM's queue, or waiting for its turn in a local sweep
    "running",
    "succeeded",
    "failed",
    "cancelled",
    "lost",  # its supervisor is gone without recording an end; never written to a ledger
]

ACTIVE: tuple[State, ...] = ("pending", "running")
RESUMABLE: tuple[State, ...] = ("failed", "lost", "cancelled")
