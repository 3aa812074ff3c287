"""Stands in for the models' work in a fast-forward: forward passes, backward passes and waiting."""

from __future__ import annotations

import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ...shared.paths import is_installed
from ..model import fingerprints
from ..patching import Patches
from .copies import Template

if TYPE_CHECKING:
    from ..core import Probe
    from .tape import Tape

_MOST_BYTES = 2**29  # of remembered outputs
_MOST_OUTPUTS = 1024
# Their `forward` holds the logic of a training step, such as logging, and not only its arithmetic.
_WITH_LOGIC = ("LightningModule",)


class _Output(NamedTuple):
    template: Template
    with_gradient: set[int]  # the ids of the tensors in it that required one
    size: int


class DryModels:
    """Runs each model once for each shape of its input, and from then on hands out copies of that output.

    `on_gradient` is called if a real backward pass ever reaches such a copy.
    """

    def __init__(self, probe: Probe, tape: Tape, on_gradient: Callable[[], None]) -> None:
        self.probe, self.tape, self.on_gradient = probe, tape, on_gradient
        self.torch = torch = sys.modules["torch"]
        self._outputs: dict[Any, _Output] = {}
        self._models: dict[int, Any] = {}  # by id, which no other module can get while it is here
        self._anchors: dict[Any, Any] = {}
        self._is_running = False
        stage = probe.stages.current
        optimizers = list(stage.optimizers) if stage else []
        parameters = (parameter for each in optimizers for parameter in fingerprints.parameters(each))
        self._gradients = [(each, each.grad) for each in parameters if each.grad is not None]
        for part in fingerprints.readable(gradient for _, gradient in self._gradients):
            part.nan_to_num_(0.0, 0.0, 0.0)  # or a loss scaler would skip every step
        self._patches = patches = Patches()
        patches.add(torch.nn.Module, "__call__", self._call)
        patches.add(torch.autograd, "grad", self._grad)
        patches.add(torch.nn.utils, "clip_grad_norm_", self._clip)
        patches.add(time, "sleep", lambda sleep, seconds: sleep(0 if self._is_training_thread() else seconds))
        patches.spread()
        # Compiled code would run its models without calling them.
        is_compiling = "torch._dynamo" in sys.modules and hasattr(
            getattr(torch, "compiler", None), "set_stance"
        )
        self._stance = torch.compiler.set_stance("force_eager") if is_compiling else None

    def close(self) -> None:
        self._patches.undo()
        self._outputs.clear()
        self._gradients.clear()
        self._models.clear()
        if self._stance:
            self._stance.__exit__(None, None, None)

    def backward(self) -> None:
        """Attach the last real gradients, for the code that reads them."""
        for parameter, gradient in self._gradients:
            if parameter.grad is None and parameter.shape == gradient.shape:
                parameter.grad = gradient

    def _is_training_thread(self) -> bool:
        return self.probe.claimed and threading.get_ident() == self.probe.thread

    def _call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running or self.tape.loaders.fetching or not self._is_training_thread():
            return original(module, *args, **kwargs)
        if isinstance(module, self.torch.nn.parallel.DistributedDataParallel):
            # Its own forward pass would expect a backward pass, and wait for the other ranks.
            if module.device_ids:
                (args,), (kwargs,) = module.scatter(args, kwargs, module.device_ids)
            return module.module(*args, **kwargs)
        if not self._stands_in_for(module):
            return original(module, *args, **kwargs)
        key = id(module), module.training, self.torch.is_grad_enabled(), _signature((args, kwargs))
        if key not in self._outputs:
            self._remember(key, self._run(original, module, args, kwargs))
        self.probe.beat.tick()
        output = self._outputs[key]
        return output.template.copy(lambda each: self._stand_in(each, id(each) in output.with_gradient))

    def _stands_in_for(self, module: Any) -> bool:
        """Losses and metrics have no parameters. They cost little, and keep counts of their own."""
        if id(module) not in self._models:
            has_logic = any(base.__name__ in _WITH_LOGIC for base in type(module).__mro__)
            has_weights = next(self.torch.nn.Module.parameters(module), None) is not None
            if has_logic or not has_weights or self._has_own_hooks(module):
                return False
            self._models[id(module)] = module
        return True

    def _has_own_hooks(self, module: Any) -> bool:
        """Whether the script collects activations in it. Its parts must then be called one by one."""
        if self.probe.replicas.are_shards:
            return False
        hooks = (
            hook for part in self.torch.nn.Module.modules(module) for hook in part._forward_hooks.values()
        )
        return any(not is_installed(hook.__code__.co_filename) for hook in hooks if hasattr(hook, "__code__"))

    def _run(self, original: Any, module: Any, args: Any, kwargs: Any) -> _Output:
        self._is_running = self.tape.is_paused = True
        try:
            real = Template(original(module, *args, **kwargs))
        finally:
            self._is_running = self.tape.is_paused = False
        self.probe.announce("dry forward")
        copies = {id(each): each.detach().clone() for each in real.tensors}
        with_gradient = {id(copies[id(each)]) for each in real.tensors if each.requires_grad}
        size = sum(each.numel() * each.element_size() for each in copies.values())
        return _Output(Template(real.copy(lambda each: copies[id(each)])), with_gradient, size)

    def _remember(self, key: Any, output: _Output) -> None:
        outputs = self._outputs
        while outputs and (
            len(outputs) >= _MOST_OUTPUTS or sum(each.size for each in outputs.values()) > _MOST_BYTES
        ):
            del outputs[next(iter(outputs))]
        outputs[key] = output

    def _stand_in(self, tensor: Any, with_gradient: bool) -> Any:
        if not with_gradient:
            return tensor.clone()
        key = tensor.dtype, tensor.device
        if key not in self._anchors:
            self._anchors[key] = self.torch.zeros((), dtype=key[0], device=key[1], requires_grad=True)
            self._anchors[key].register_hook(lambda _: self.on_gradient())
        return tensor + self._anchors[key]

    def _grad(self, original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return original(outputs, inputs, *args, **kwargs)
        creates_graph = bool(kwargs.get("create_graph", args[2:] and args[2]))
        some = [inputs] if hasattr(inputs, "detach") else inputs
        return tuple(self._stand_in(self.torch.zeros_like(each), creates_graph) for each in some)

    def _clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """It would read every gradient. What the script reads from its result is on the tape."""
        return self.torch.ones((), device=self._gradients[0][1].device if self._gradients else None)


def _signature(value: Any, depth: int = 0) -> Any:
    """What of a model's input may decide the shape of its output. A number is rather a step or a weight."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return tuple(value.shape), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(_signature(item, depth + 1) for item in value) if depth < 6 else len(value)
    if isinstance(value, dict):
        return tuple((name, _signature(item, depth + 1)) for name, item in value.items())
    if value is None or type(value) is bool or (type(value) is str and depth <= 2):
        return value
    return type(value), None if isinstance(value, (int, float, str)) else _signature(Template(value).views)
