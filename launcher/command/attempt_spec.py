"""The description of an attempt that the leading supervisor sends to every node."""

from dataclasses import dataclass, field

from launcher.checkpoints.schema import Checkpoint
from launcher.policy.remedies import Remedies


@dataclass
class AttemptSpec:
    """What to start in one attempt. It is the same for every node."""

    number: int
    master_addr: str
    port: int
    remedies: Remedies = field(default_factory=dict)
    checkpoint: Checkpoint | None = None  # fills `{checkpoint}`
    env: dict[str, str] = field(default_factory=dict)
    changed_folders: list[str] = field(default_factory=list)  # folders in which the leader has moved files
    staged: dict[int, Remedies] = field(default_factory=dict)  # the remedies that apply to one stage only
    common: Remedies | None = None  # if any are staged: the remedies that apply to every stage
