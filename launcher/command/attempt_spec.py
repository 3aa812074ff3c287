"""What the leading supervisor asks every node to start."""

from dataclasses import dataclass, field

from launcher.checkpoints.schema import Checkpoint
from launcher.policy.remedies import Remedies


@dataclass
class AttemptSpec:
    """The description of one attempt, which is the same for every node."""

    number: int
    master_addr: str
    port: int
    remedies: Remedies = field(default_factory=dict)
    checkpoint: Checkpoint | None = None  # fills `{checkpoint}`
    env: dict[str, str] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)  # folders in which the leader has moved files
    staged: dict[int, Remedies] = field(default_factory=dict)  # by stage: remedies that are for it alone
    common: Remedies | None = None  # those that then hold for every stage
