"""Reads the frames of an out-of-memory error: what the script was doing, and what could make room."""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..shared.evaluation import names_evaluation
from . import batch_options, call_stack
from .model import blocks, fingerprints, learning_rates, reachable

if TYPE_CHECKING:
    from .core import Probe

_WITHOUT_GRADIENTS = ("no_grad", "inference_mode")
_NEXT_FACTOR = 0.5  # as in the default ladder


def report(probe: Probe, error: BaseException) -> None:
    lines = list(traceback.walk_tb(error.__traceback__))
    models = models_in([frame for frame, _ in lines])
    is_evaluating = _is_evaluating(probe, lines, models)
    if is_evaluating is not None:
        probe.fact("in_evaluation" if is_evaluating else "in_training")
    if is_evaluating:
        return
    learning_rates.Record.now(probe).write(probe)
    rule_out_recompute(probe, models)
    spawner = sys.modules.get("multiprocessing")
    may_be_parents = not batch_options.found and spawner and spawner.parent_process()
    # Once the remedy is in force, to call it unavailable would deny the effect that it has had.
    if not (may_be_parents or batch_options.change()) and (reason := batch_options.obstacle(_NEXT_FACTOR)):
        probe.unavailable("micro_batch", reason)


def rule_out_recompute(probe: Probe, models: list[Any]) -> None:
    if models and "recompute" not in probe.remedies and (reason := blocks.obstacle(models)):
        probe.unavailable("recompute", reason)


def models_in(frames: list[FrameType]) -> list[Any]:
    """The modules that these frames hold, and those that the script's live variables do."""
    module = sys.modules["torch"].nn.Module
    values = [each for _, _, each in reachable.holders()]
    for _, value in (variable for frame in frames for variable in call_stack.variables(frame)):
        members = () if issubclass(type(value), module) else reachable.members_of(value)
        values += [value, *dict(members).values()]
    return list({id(each): each for each in values if issubclass(type(each), module)}.values())


def _is_evaluating(probe: Probe, lines: list[tuple[FrameType, int]], models: list[Any]) -> bool | None:
    """Two of three signs must agree, as each alone misleads. None if there is too little to go by.

    Some models train in evaluation mode, a teacher runs without gradients, and a name is only a name.
    """
    packages = [str(frame.f_globals.get("__name__")) for frame, _ in lines]
    if any(name in ("torch.autograd", "torch.optim.optimizer") for name in packages[-4:]):
        return False
    is_in_eval_mode = _is_in_eval_mode(probe, models)
    is_named = names_evaluation(frame.f_code.co_name for frame, _ in lines)
    signs = bool(is_in_eval_mode) + is_named + any(_is_without_gradients(*line) for line in lines)
    return True if signs >= 2 else None if is_in_eval_mode is None else False


def _is_in_eval_mode(probe: Probe, models: list[Any]) -> bool | None:
    """Whether all the layers that have weights in training are. None if there are no such layers."""
    stage, module = probe.stages.current, sys.modules["torch"].nn.Module
    optimizers = [*probe.stages.unused, *(stage.optimizers if stage else ())]
    trained = {id(parameter) for each in optimizers for parameter in fingerprints.parameters(each)}
    layers = (layer for model in models for layer in module.modules(model))
    modes = {
        layer.training for layer in layers if not trained.isdisjoint(map(id, layer._parameters.values()))
    }
    return True not in modes if modes else None


def _is_without_gradients(frame: FrameType, line: int) -> bool:
    """The exception has left the `with` block by now, so only the source can tell."""
    if frame.f_code.co_name == "decorate_context":
        factory = dict(call_stack.variables(frame)).get("ctx_factory")
        return type(getattr(factory, "__self__", None)).__name__ in _WITHOUT_GRADIENTS
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    if any(word in source for word in _WITHOUT_GRADIENTS):
        with suppress(SyntaxError, ValueError):
            around = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With))
            items = (
                item
                for node in around
                if node.lineno <= line <= (node.end_lineno or 0)
                for item in node.items
            )
            return any(word in ast.dump(item) for item in items for word in _WITHOUT_GRADIENTS)
    return False
