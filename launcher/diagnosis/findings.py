"""Defines a `Finding`, and picks the exception in a chain that is its root cause."""

from dataclasses import dataclass, field

from launcher.diagnosis.catalogue import EXTERNAL, Catalogue, Role, Signature
from launcher.diagnosis.classes import FailureClass
from launcher.diagnosis.lines import Printed
from launcher.diagnosis.result import Tier
from launcher.diagnosis.tracebacks import Chain, Raised

TIERS: dict[Role, Tier] = {
    "cause": Tier.LIKELY,
    EXTERNAL: Tier.EXTERNAL,
    "symptom": Tier.SYMPTOM,
    "echo": Tier.ECHO,
}


@dataclass(eq=False)
class Finding:
    """One piece of evidence in a log: an exception, or a line that matches a signature."""

    signature: Signature
    printed: Printed
    tier: Tier
    rank: int | None = None
    raised: Raised | None = None
    uncaught: bool = False
    step: int = 0  # the number of progress lines before it
    order: int = 0  # the number of lines before it
    relayed: bool = False  # torchrun, mp.spawn or Hydra printed it on behalf of a rank
    context: list[Printed] = field(default_factory=list)
    file: str | None = None
    time: float | None = None

    @property
    def cls(self) -> FailureClass:
        return self.signature.cls

    @property
    def text(self) -> str:
        return self.raised.text if self.raised else self.printed.text

    @property
    def is_routine(self) -> bool:
        """Whether it is a kind of error that healthy programs raise and catch all the time."""
        return self.cls in ("user_error", "environment", "unknown") and self.signature.role != "exit"

    @property
    def is_exit(self) -> bool:
        """Whether it reports that a process has ended."""
        return self.signature.role == "exit" or self.cls in ("killed", "native_crash")

    def explains(self, other: "Finding") -> bool:
        return other.cls in self.signature.explains or other.signature.name in self.signature.explains


def tier_of(signature: Signature) -> Tier:
    if signature.role == "exit":
        return Tier.STATUS if signature.cls == "unknown" else Tier.SIGNAL
    return TIERS[signature.role]


def from_chain(
    chain: Chain, catalogue: Catalogue, continuations: list[Finding], fatal: bool
) -> Finding | None:
    """The chain's root cause. `continuations` are the findings in the further lines of its last message."""
    members = [
        Finding(signature, raised.printed, tier_of(signature), raised=raised)
        for raised in ([] if chain.ignored else chain.members)
        if (signature := catalogue.identify(raised)).role != "noise"
    ]
    if not members:
        return None
    root = members[0]
    for later in members[1:]:
        if _supersedes(later, root):
            root = later
    for continuation in continuations:
        if root.signature.is_general or root.tier > Tier.LIKELY or continuation.explains(root):
            root.signature, root.tier, root.context = (
                continuation.signature,
                continuation.tier,
                [continuation.printed],
            )
    root.uncaught = fatal or chain.is_uncaught
    if root.uncaught and root.tier == Tier.LIKELY:
        root.tier = Tier.CAUSE
    return root


def _supersedes(later: Finding, root: Finding) -> bool:
    """Whether a later exception is the better cause. Usually it only comes from handling the first."""
    if root.signature.role == "exit":
        return True
    if later.tier > Tier.LIKELY:
        return False
    if later.cls == "unknown" and root.raised and any(frame.is_users for frame in root.raised.frames):
        return (
            False  # a library catches its own errors all the time, but this one came through the user's code
        )
    if later.is_routine:
        return root.signature.is_general
    return root.is_routine or root.tier == Tier.ECHO
