"""What a rehearsal has observed, as plain data for the judgement."""

from dataclasses import dataclass, field
from typing import TypeVar

from launcher.run.replay import Attempt, Run
from launcher.shared.events import Event, Fact, of_type

Some = TypeVar("Some", bound=Event)


@dataclass
class Confinement:
    """How the script was kept from changing anything."""

    method: str  # namespaces, landlock or none
    has_overlays: bool  # it saw every path as it is; otherwise it ran in the mirror
    network: str  # closed by the kernel, guarded by Python, or open


@dataclass
class Observations:
    run: Run
    confinement: Confinement
    events: dict[int, list[Event]] = field(default_factory=dict)  # by attempt
    has_losses: bool = False
    inherited: list[str] = field(default_factory=list)  # an earlier run's files that it resumed from
    interrupted: int | None = None  # the attempt that was preempted
    poisoned: int | None = None  # the attempt that got NaN into its weights
    is_out_of_time: bool = False
    output: list[str] = field(default_factory=list)  # the last lines that the last attempt printed

    def attempt(self, number: int | None) -> Attempt | None:
        return self.run.attempts[number - 1] if number else None

    def after(self, number: int | None) -> list[Attempt]:
        return self.run.attempts[number:] if number else []

    def every(self, kind: type[Some]) -> list[Some]:
        return [event for events in self.events.values() for event in of_type(events, kind)]

    @property
    def facts(self) -> set[str]:
        return {event.name for event in self.every(Fact)}

    @property
    def steps(self) -> int:
        """The furthest step, counted from where the script first began."""
        ends = [each.finished for each in self.run.attempts if each.finished and each.finished.step]
        return max((each.step or 0 for each in ends), default=0) - (ends[0].origin or 0 if ends else 0)

    @property
    def has_finished(self) -> bool:
        return self.run.state == "succeeded"
