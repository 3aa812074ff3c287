"""Support for transformers' Trainer: reads its planned steps and early stops, and gives it its checkpoint."""

from __future__ import annotations

from typing import Any

from ..core import Probe
from ..resume import methods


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
    train = methods.advice(probe, "transformers", "resume_from_checkpoint", ("transformers.integrations",))
    probe.patch_method("transformers.trainer", "Trainer", "train", train)
