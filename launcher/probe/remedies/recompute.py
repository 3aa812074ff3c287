"""The remedy `recompute`: drops the activations of repeated blocks, and recomputes them in the backward pass.

No model is altered, so its keys, its pickles and its copies stay as they are. A block that cannot be repeated
exactly keeps its activations.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from functools import partial
from typing import Any, NoReturn

from ..core import Probe
from ..model import blocks, reachable
from ..patching import around
from .recomputation.replay import Call
from .recomputation.snapshot import Unrepeatable

_CHECK_EVERY = 16  # calls of a block; on a device, a check waits for the queue
_MOST_SEARCHES = 32  # of the script's variables, should it make a new module in every step
_CHECKPOINT = os.path.join("torch", "utils", "checkpoint.py")


def install(torch: Any, probe: Probe) -> None:
    recomputer = Recomputer(torch, probe)
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    compiler = getattr(frames, "get_eval_frame_callback", lambda: None)  # also set in a graph break

    def call(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or compiler() or not torch.is_grad_enabled():
            return original(module, *args, **kwargs)
        return recomputer.call(original, module, args, kwargs)

    def on_compile() -> None:
        torch._dynamo.eval_frame.skip_code(call.__code__)
        recomputer.obstacle = recomputer.obstacle or blocks.COMPILED

    around(torch.nn.Module, "__call__", call)
    probe.on("compile", on_compile)
    probe.on("exception", recomputer.report)
    probe.on("end", recomputer.report)


class Recomputer:
    """Finds the blocks of the models that are called, and runs each block's `forward` as a `Call`."""

    def __init__(self, torch: Any, probe: Probe) -> None:
        self.torch, self.probe = torch, probe
        self.obstacle = ""  # why a block is not recomputed
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._blocks: dict[int, int] = {}  # by id: how many of its calls have dropped their activations
        self._searches = 0
        self._is_inside = False
        self._has_acted = False

    def call(self, original: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if self._is_inside or threading.current_thread() is not threading.main_thread():
            return original(module, *args, **kwargs)
        if id(module) not in self._seen:
            with self.probe.guard("looking for repeated blocks"):
                self._search(module)
        if id(module) not in self._blocks or self._is_special() or self._is_checkpointed():
            return original(module, *args, **kwargs)
        # By way of the instance, so that the block's own hooks and FSDP's stay outside of what is repeated.
        own = vars(module).get("forward")
        vars(module)["forward"] = partial(self._enter, module, own)
        try:
            return original(module, *args, **kwargs)
        finally:
            _put_back(module, own)

    def report(self) -> None:
        is_hopeless = self.obstacle or (self._seen and not self._blocks)
        if is_hopeless and not self._has_acted:
            self.probe.unavailable("recompute", self.obstacle or blocks.NO_BLOCKS)

    def _enter(self, block: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        _put_back(block, own)
        return self._inside(self._forward, block, args, kwargs)

    def _search(self, module: Any) -> None:
        """The script may call its blocks itself, or the model's `forward`, so its variables are read too."""
        modules = self.torch.nn.Module.modules
        models = [module]
        if (
            self._searches < _MOST_SEARCHES
            and next(self.torch.nn.Module.parameters(module), None) is not None
        ):
            self._searches += 1
            held = (each for _, _, each in reachable.holders() if isinstance(each, self.torch.nn.Module))
            models = [each for each in held if any(part is module for part in modules(each))] or models
        for model in models:
            for part in modules(model):
                if id(part) not in self._seen:
                    self._seen[id(part)] = part
                    self._blocks.pop(id(part), None)  # a module that is gone may have had this id
            for block in blocks.find(model):
                self._blocks.setdefault(id(block), 0)

    def _is_special(self) -> bool:
        """A dry step has no backward pass, a trace would record ours, and `torch.func` forbids our hooks."""
        native = self.torch._C
        return bool(
            self.probe.steps.dry or native._get_tracing_state() or native._are_functorch_transforms_active()
        )

    def _is_checkpointed(self) -> bool:
        """Whether the call is part of a recomputation, or of what the script itself will recompute."""
        hooks = getattr(self.torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)(True)
        is_hooked = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
        frame: Any = sys._getframe()
        while frame and not frame.f_code.co_filename.endswith(_CHECKPOINT):
            frame = frame.f_back
        if is_hooked or frame:
            self.obstacle = self.obstacle or blocks.CHECKPOINTED
        return bool(is_hooked or frame) or self.torch._C._current_graph_task_id() != -1

    def _forward(self, block: Any, args: Any, kwargs: Any) -> Any:
        count, call = self._blocks[id(block)], None
        try:
            call = Call(block, args, kwargs, self.probe.replicas.are_shards or _is_fsdp2(block), self._refuse)
        except Exception as error:
            self._give_up(block, error)
        if call is None or not call.has_gradients:
            return block.forward(*args, **kwargs)
        try:
            forward = partial(self._inside, block.forward)
            output = call.run(forward, args, kwargs, is_trial=not count, is_checked=count % _CHECK_EVERY == 0)
            try:
                if call.drop(output):
                    self._blocks[id(block)], self._has_acted = count + 1, True
                    self.probe.applied("recompute")
            except Exception as error:
                self._give_up(block, error)
        finally:
            call.abandon()
        return output

    def _inside(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        before, self._is_inside = self._is_inside, True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_inside = before

    def _give_up(self, block: Any, error: Exception) -> None:
        """Leave this block alone from now on, and try the blocks inside it."""
        if "out of memory" in str(error):
            raise error
        self.obstacle = str(error) if isinstance(error, Unrepeatable) else f"a block's state is {error!r}"
        del self._blocks[id(block)]
        self._blocks.update((id(inner), 0) for inner in blocks.find(block))

    def _refuse(self, reason: str) -> NoReturn:
        self.probe.unavailable("recompute", reason)
        self.probe.halt(f"recomputed activations would change the experiment, as {reason}")


def _put_back(block: Any, own: Any) -> None:
    """`own` is the `forward` that the instance had, as under accelerate's hooks."""
    if own is None:
        vars(block).pop("forward", None)
    else:
        vars(block)["forward"] = own


def _is_fsdp2(block: Any) -> bool:
    return hasattr(block, "reshard")
