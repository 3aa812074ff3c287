"""What one call of `launch` asks for."""

from dataclasses import dataclass, field

from launcher.run.plan import Plan


@dataclass
class Launch:
    plans: list[Plan]
    root: str  # the sweep's folder, or the run's
    sweep: bool = False
    dry_run: bool = False
    wait: bool = False
    detach: bool = False
    resumes: bool = False  # by `launch resume`: the same experiments, whatever keys have changed
    rewind: int | None = None  # the step that a resumed run is to go back to
    notes: list[str] = field(default_factory=list)  # to print before the start
