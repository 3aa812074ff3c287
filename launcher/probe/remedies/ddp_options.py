"""Observes how the script uses DDP and activation checkpointing, and applies the remedies that change it.

These are `find_unused_parameters`, `static_graph` and `non_reentrant`.
"""

from __future__ import annotations

import inspect
from typing import Any

from ..core import Probe
from ..patching import around


def install(torch: Any, probe: Probe) -> None:
    probe.after_import("torch.utils.checkpoint", lambda module: _checkpointing(module, probe))
    if torch.distributed.is_available():
        _flags(torch.nn.parallel.DistributedDataParallel, probe)


def _flags(ddp: Any, probe: Probe) -> None:
    signature = inspect.signature(ddp.__init__)

    def construct(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        try:
            call = signature.bind(model, *args, **kwargs)
        except TypeError:  # torch's own message is the one to show
            return original(model, *args, **kwargs)
        # Arguments stay positional or named as they came, which another wrapper may count on.
        positional, names = list(args), list(signature.parameters)[1 : 1 + len(args)]
        for flag in ("find_unused_parameters", "static_graph"):
            if call.arguments.get(flag):
                probe.fact(flag)
            if flag in probe.remedies and flag in names:
                positional[names.index(flag)] = probe.remedies[flag]
            elif flag in probe.remedies and flag in signature.parameters:
                kwargs[flag] = probe.remedies[flag]
        original(model, *positional, **kwargs)
        probe.replicas.wrappers.add(model)
        if probe.remedies.get("static_graph") and not model.static_graph:
            model._set_static_graph()  # torch 1.10 has no argument for it
        for flag in ("find_unused_parameters", "static_graph"):
            if flag in probe.remedies and getattr(model, flag, None) == probe.remedies[flag]:
                probe.applied(flag)

    def set_static_graph(original: Any, model: Any) -> None:
        remedy = probe.remedies.get("static_graph")
        if not remedy:  # under the remedy, the call may be the probe's own
            probe.fact("static_graph")
        if remedy is not False:
            original(model)

    def no_sync(original: Any, model: Any) -> Any:
        probe.fact("accumulates")
        return original(model)

    around(ddp, "__init__", construct)
    around(ddp, "_set_static_graph", set_static_graph)
    around(ddp, "no_sync", no_sync)


def _checkpointing(module: Any, probe: Probe) -> None:
    """Patch CheckpointFunction, which every reentrant call uses, however `checkpoint` was imported."""
    function = module.CheckpointFunction
    has_choice = "use_reentrant" in inspect.signature(module.checkpoint).parameters

    def apply(cls: Any, *args: Any) -> Any:
        if cls is function:  # a library's subclass has arguments of its own
            probe.fact("checkpointing")
            if probe.remedies.get("non_reentrant") and has_choice:
                probe.applied("non_reentrant")
                run, preserve, *inputs = args
                return module.checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=preserve)
            if probe.remedies.get("non_reentrant"):
                probe.unavailable("non_reentrant", "it needs torch 1.11 or later")
        return super(function, cls).apply(*args)

    function.apply = classmethod(apply)
