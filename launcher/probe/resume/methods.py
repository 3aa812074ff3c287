"""Gives a library's `fit` or `train` the checkpoint that the supervisor chose, if the script passes none."""

from __future__ import annotations

import inspect
import sys
import zlib
from typing import TYPE_CHECKING, Any, Callable

from ...checkpoints import journal
from ...checkpoints.files import Stamp
from ...shared.events import TrainingCallEnded
from ...shared.paths import is_under
from .. import call_stack
from . import parsers

if TYPE_CHECKING:
    from ..core import Probe

_PER_RANK = ("rank", "gpu", "device")  # variables that differ between the ranks of one call


def advice(probe: Probe, via: str, keyword: str, searches: tuple[str, ...]) -> Callable[..., Any]:
    """The wrapper for a method that resumes from its argument `keyword`.

    Calls from the modules that have one of `searches` in their names are a library's own trials.
    """

    def train(original: Any, *args: Any, **kwargs: Any) -> Any:
        check, call = probe.stages.guess_check, None
        with probe.guard("handing over the checkpoint"):
            caller = next(call_stack.frames())
            module = caller.f_globals.get("__name__", "")
            if probe.has_settings and not check.call and not any(each in module for each in searches):
                bound = inspect.signature(original).bind_partial(*args, **kwargs)
                check.calls += 1
                call = check.call = _describe(via, keyword, check.calls, caller)
                call["is_free"] = bound.arguments.get(keyword) is None
                if call["is_free"] and _is_due(probe, call):
                    bound.arguments[keyword] = check.orders["value"]
                    args, kwargs = bound.args, bound.kwargs
                    check.is_handed = check.is_pending = True
                    probe.stages.record(journal.Handed())
            del caller
        if call is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        finally:
            check.call = None
        if check.is_pending:
            check.is_pending = False  # it may have had no step left to take
            probe.stages.record(journal.Handed(has_returned=True))
        if probe.claimed:
            probe.emit(TrainingCallEnded(call["number"]))
        return result

    return train


def _describe(via: str, keyword: str, number: int, caller: Any) -> dict[str, Any]:
    """What tells this call from the script's others: a fold's number, say, or the line that it is on."""
    variables = {
        name: value
        for name, value in call_stack.integers().items()
        if not any(word in name.lower() for word in _PER_RANK)
    }
    arguments = [word for word in sys.argv[1:] if not word.startswith(("--local", "hydra."))]
    variables.update(line=caller.f_lineno, arguments=zlib.crc32(ascii(arguments).encode()) % 4096)
    return {
        "via": via,
        "program": parsers.program(),
        "name": keyword,
        "number": number,
        "variables": variables,
    }


def _is_due(probe: Probe, call: dict[str, Any]) -> bool:
    check, inventory = probe.stages.guess_check, probe.stages.inventory
    orders = check.orders
    if check.is_handed or (orders.get("via"), orders.get("program")) != (call["via"], call["program"]):
        return False
    if check.is_spent or not is_same_call(call, orders["call"], orders["other_calls"]):
        return False
    # An earlier stage that was trained again may have saved under the same name.
    files = [(path, file) for path, file in inventory.files.items() if is_under(path, orders["value"])]
    return all((stamp := Stamp.of(path)) and stamp.fits(file.stamps) for path, file in files if file.holds)


def is_same_call(call: dict[str, Any], wanted: dict[str, Any], others: list[dict[str, Any]]) -> bool:
    """Whether `call` repeats the `wanted` one of an earlier attempt, and none of the `others`.

    A script may skip the folds that are done, so the variables count for more than the calls' order.
    """
    ours, theirs = call["variables"], wanted["variables"]
    # After a call that ended, the script may have gone on to the next fold, of which nothing is known.
    if wanted.get("has_ended") and any(ours.get(name) != theirs[name] for name in theirs if "." not in name):
        return False
    for other in others:
        telling = {
            name: value for name, value in other["variables"].items() if theirs.get(name, value) != value
        }
        lead = sum((ours.get(name) == theirs[name]) - (ours.get(name) == telling[name]) for name in telling)
        if lead <= 0 if telling else not other["number"] != call["number"] == wanted["number"]:
            return False
    return bool(others) or call["number"] == wanted["number"]
