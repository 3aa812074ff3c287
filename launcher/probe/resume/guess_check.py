"""Reports the ways to resume that a stage offers, and judges the start of a stage that was given a guess."""

from __future__ import annotations

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...checkpoints import verify
from ...checkpoints.journal import RESUMED, Start
from ...shared import jsonlines, resume_orders
from ...shared.events import ResumeOptions
from ...shared.paths import AttemptFolder
from ..patching import around
from . import parsers

if TYPE_CHECKING:
    from ..core import Probe

_INHERITED = "_launcher_resume"  # an attribute of a `multiprocessing.Process`, which is pickled with it


def is_spent(attempt_folder: str, rank: int) -> bool:
    """Whether an earlier process with this rank has resumed by the guess.

    The next command in a shell script is then another stage or an evaluation, and must not get it too.
    """
    lines = jsonlines.read(AttemptFolder(Path(attempt_folder)).rank(rank, "events"))
    reports = (line for line in lines if line["kind"] == ResumeOptions.kind)
    return any(line["by_guess"] and line["pid"] != os.getpid() for line in reports)


def install(torch: Any, probe: Probe) -> None:
    def new_process(original: Any, process: Any, *args: Any, **kwargs: Any) -> None:
        original(process, *args, **kwargs)
        check = probe.stages.guess_check
        if parsers.found or check.call:  # a spawned rank neither parses nor calls `fit` itself
            vars(process)[_INHERITED] = list(parsers.found.values()), check.call, check.is_pending

    probe.after_import(
        "multiprocessing.process", lambda module: around(module.BaseProcess, "__init__", new_process)
    )


class GuessCheck:
    """One process's part in a guess."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.calls = 0  # of a library's `fit` or `train`
        self.call: dict[str, Any] | None = None  # the one that is running
        self.is_handed = False  # one of them has been given the checkpoint
        self.is_pending = False  # and its start has not been judged
        self._has_resumed = False

    @cached_property
    def orders(self) -> dict[str, Any]:
        return resume_orders.read(str(self.probe.folder.path))

    @cached_property
    def is_spent(self) -> bool:
        return is_spent(str(self.probe.folder.path), self.probe.rank)

    def _inherited(self) -> tuple[list[dict[str, Any]], dict[str, Any] | None, bool]:
        module = sys.modules.get("multiprocessing")
        return getattr(module and module.current_process(), _INHERITED, ([], None, False))

    def problem(self, start: Start, seen: verify.Observation) -> str | None:
        """The key in `verify.PROBLEMS` if the guess has not made this stage resume as it should."""
        if not self.orders:
            return None
        is_method = self.orders["via"] in resume_orders.METHODS
        if self._has_resumed or self.is_spent:
            is_again = start.how == RESUMED and any(each.parent == start.parent for each in seen.earlier)
            return "twice" if is_again and not is_method else None
        if is_method and not (self.is_pending or self._inherited()[2]):
            return None
        problem = verify.fault_of_guess(
            start,
            seen,
            self.probe.stages.inventory,
            is_path=self.orders["is_path"],
            may_be_done=is_method or self.orders["is_confirmed"],
        )
        # A rank that receives its state from another cannot tell. The supervisor compares it with rank 0.
        problem = None if self.probe.rank and start.how != RESUMED else problem
        self._has_resumed = not problem
        return problem

    def report(self, start: Start) -> None:
        options, call, _ = self._inherited()
        options, call = list(parsers.found.values()) or options, self.call or call
        if not start.problem and (self._has_resumed or (self.probe.rank == 0 and (options or call))):
            self.probe.emit(ResumeOptions(start.segment, start.stage, options, call, self._has_resumed))
