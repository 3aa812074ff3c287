"""The result of a check. `--json` prints these fields."""

from dataclasses import dataclass, field
from typing import Literal

from launcher.check.observations import Confinement
from launcher.diagnosis.result import Diagnosis

# `works` was seen to; `ready` was not tried, and nothing that was seen stands in its way.
State = Literal["works", "ready", "gap", "forbidden", "not_needed", "not_seen"]
Verdict = Literal["protected", "fails", "gaps", "inconclusive"]
EXIT_STATUS: dict[Verdict, int] = {"protected": 0, "fails": 1, "gaps": 3, "inconclusive": 4}


@dataclass
class Finding:
    name: str
    state: State
    text: str
    advice: str = ""


@dataclass
class Findings:
    verdict: Verdict
    headline: str
    confinement: Confinement
    advice: str = ""
    diagnosis: Diagnosis | None = None  # of the failure that ended the check
    output: list[str] = field(default_factory=list)  # the script's last lines, where they may explain it
    protections: list[Finding] = field(default_factory=list)
    remedies: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how the check differed from tonight's run
