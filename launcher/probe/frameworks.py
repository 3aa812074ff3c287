"""What is particular to Lightning and transformers' Trainer. All else reaches them through torch."""

from __future__ import annotations

import math
from typing import Any

from .patching import around
from .state import Probe


def install(torch: Any, probe: Probe) -> None:
    def slurm_environment(original: Any, environment: Any, *args: Any, **kwargs: Any) -> None:
        original(environment, *args, **kwargs)
        if probe.active:
            environment.auto_requeue = False  # that is the supervisor's decision

    def lightning_start(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(loop, *args, **kwargs)
        with probe.guard("asking Lightning for its last step"):
            trainer = loop.trainer
            # Lightning counts a step for each optimizer.
            if trainer.max_steps > 0 or math.isfinite(trainer.num_training_batches):
                total = trainer.estimated_stepping_batches
                if len(trainer.optimizers) == 1 and math.isfinite(total):
                    probe.beat.total = max(0, int(total))
        return result

    def transformers_start(
        original: Any, handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        with probe.guard("asking transformers for its last step"):
            probe.beat.total = int(state.max_steps)
        return original(handler, args, state, *rest, **kwargs)

    def patch(module: str, cls: str, method: str, advice: Any) -> None:
        probe.after_import(module, lambda found: around(getattr(found, cls, None), method, advice))

    for package in ("lightning.fabric", "lightning_fabric"):
        patch(f"{package}.plugins.environments.slurm", "SLURMEnvironment", "__init__", slurm_environment)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patch(f"{package}.loops.fit_loop", "_FitLoop", "on_run_start", lightning_start)
    patch("transformers.trainer_callback", "CallbackHandler", "on_train_begin", transformers_start)
