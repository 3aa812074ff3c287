"""Support for transformers' Trainer: reads the number of steps that it plans, and whether it stops early."""

from __future__ import annotations

from typing import Any

from ..core import Probe


def install(torch: Any, probe: Probe) -> None:
    def start(original: Any, handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        with probe.guard("asking transformers for its last step"):
            probe.beat.total = int(state.max_steps)
        return original(handler, args, state, *rest, **kwargs)

    def end(original: Any, handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        with probe.guard("asking transformers why it stops"):
            is_meant = any(getattr(each, "early_stopping_patience_counter", 0) for each in handler.callbacks)
            probe.beat.end_loop(state.global_step, is_meant)
        return original(handler, args, state, *rest, **kwargs)

    probe.patch_method("transformers.trainer_callback", "CallbackHandler", "on_train_begin", start)
    probe.patch_method("transformers.trainer_callback", "CallbackHandler", "on_train_end", end)
