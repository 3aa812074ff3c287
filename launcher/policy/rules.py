"""The schema of the files in `conf/policy/`, and the `Decision` that a policy leads to."""

from dataclasses import dataclass, field
from typing import Literal

from launcher.diagnosis.classes import FailureClass
from launcher.policy.actions import Action
from launcher.policy.remedies import CATALOGUE, Remedies

# The conditions that a rung can name in `when` and `unless`.
FACTS = {
    "half_precision": "the script asks for fp16 or bf16",
    "bf16_possible": "the script asks for fp16, on a device that has bf16",
    "under_bf16": "the script raised an error while bf16 stood in for its fp16",
    "bad_batch": "one batch gave a non-finite loss or gradient from finite weights",
    "loss_recovered": "the loss was finite again after that batch",
    "bad_sample": "a training sample could not be read, and its index is known",
    "own_checkpoint": "`weights_only` refused a file that this run wrote",
    "sudden": "the loss went from normal to non-finite without climbing",
    "recurring": "this class has failed before, and the run has made progress since",
    "checkpointing": "reentrant activation checkpointing is in use",
    "accumulates": "gradients accumulate over several backward passes",
    "static_graph": "DDP's static graph is on",
    "find_unused_parameters": "DDP's search for unused parameters is on",
    "loader_workers": "a data loader has worker processes",
    "old_allocator": "torch is older than 2.1, and rejects expandable segments",
    "unfragmented": "too little memory was reserved but unallocated to have served the request",
    "memory_taken": "other processes held the device memory that was missing",
    "in_evaluation": "the memory ran out in an evaluation",
    "cudnn": "the error names cuDNN",
    "in_backward": "ranks wait in a backward pass",
    "nccl": "a process group uses NCCL",
    "timed_out": "a collective or the store timed out",
    "culprit": "the others wait for a rank that is not in their collective",
    "late_rank_works": "the rank that the others wait for was moving on through its code",
    "late_rank_busy": "the rank that the others wait for was using the CPU, doing I/O or polling",
    "worker_stuck": "a rank waits for a data loader's worker that does nothing",
    "uneven_loaders": "the ranks' training loaders differ in length",
    "skipped_reduction": "a rank went on from a backward pass whose gradients the others still wait for",
    "race": "a rank missed a file or folder that another rank may have been about to make",
    "before_first_step": "the attempt made no step",
    "same_host": "this class has failed on this node before, with no progress since",
    "only_this_host": "this class has failed before in this launch, and always on this node",
    "scheduler": "the job can be requeued",
}


@dataclass
class Rung:
    """One entry in a ladder: an action, the remedies to apply with it, and when it may be used."""

    action: str = "restart"  # a `RungAction` once `check` has passed it
    remedies: list[str] = field(default_factory=list)  # as in `apply=`; they replace the previous rung's
    adds: bool = False  # the previous rung's remedies stay as well
    when: list[str] = field(default_factory=list)  # facts that must all hold
    unless: list[str] = field(default_factory=list)
    times: int = 1
    depth: int = 1  # for a rollback: 2 goes one kept checkpoint further back


@dataclass
class Policy:
    """The `policy.*` keys: a ladder for each class of failure, and the limits on retrying."""

    ladders: dict[str, list[Rung]] = field(default_factory=dict)
    restart: bool = True
    numerics: bool = True  # whether remedies may change the numerics
    forbid: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)  # opt-in remedies; see docs/reference/remedies.md
    collapse: Literal["warn", "rollback"] = "warn"  # in a run that has not diverged before
    nan_grace: int = 2  # steps in which the script may mend non-finite weights by itself
    failures: int = 10  # the longest streak of failures, all classes together
    backoff: float = 2.0  # seconds before the second repeat; doubled for each further one
    max_backoff: float = 300.0
    min_lr_scale: float = 0.01
    space_wait: float = 3600.0  # seconds to wait for room on a full disk

    def forbidden(self) -> list[str]:
        return [
            name
            for name, remedy in CATALOGUE.items()
            if name in self.forbid or (remedy.numerics and not self.numerics)
        ]


@dataclass
class Decision:
    """What to do after a failure. Ledgers store it, so its fields cannot be renamed."""

    action: Action
    reason: str
    remedies: Remedies = field(default_factory=dict)  # all that are in force for the next attempt
    rungs: dict[FailureClass, int] = field(default_factory=dict)  # the rung taken, by class
    added: dict[FailureClass, Remedies] = field(default_factory=dict)  # that rung's remedies, by class
    skipped: list[str] = field(default_factory=list)  # rungs passed over, each with its reason
    delay: float = 0.0
    before: int | None = None  # a rollback goes to a checkpoint at or before this step
    depth: int = 1
    exclude: str | None = None  # a host
