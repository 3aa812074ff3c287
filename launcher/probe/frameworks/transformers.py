"""Support for transformers' Trainer: its planned steps and early stops, its checkpoint and its batch size."""

from __future__ import annotations

from typing import Any

from .. import batch_options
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

    def settle_arguments(original: Any, arguments: Any) -> Any:
        with probe.guard("reading transformers' batch size"):
            batch_options.adjust(arguments, "transformers")
        return original(arguments)

    probe.patch_method("transformers.training_args", "TrainingArguments", "__post_init__", settle_arguments)
    probe.patch_method("transformers.trainer_callback", "CallbackHandler", "on_train_begin", start)
    probe.patch_method("transformers.trainer_callback", "CallbackHandler", "on_train_end", end)
    train = methods.advice(probe, "transformers", "resume_from_checkpoint", ("transformers.integrations",))
    probe.patch_method("transformers.trainer", "Trainer", "train", train)
