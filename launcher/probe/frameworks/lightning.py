"""Support for Lightning: reads its planned steps, gives `fit` its checkpoint, and stops its requeues."""

from __future__ import annotations

import math
from typing import Any

from ..core import Probe
from ..resume import methods


def install(torch: Any, probe: Probe) -> None:
    def slurm_environment(original: Any, environment: Any, *args: Any, **kwargs: Any) -> None:
        original(environment, *args, **kwargs)
        if probe.active:
            environment.auto_requeue = False  # that is the supervisor's decision

    def start(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(loop, *args, **kwargs)
        with probe.guard("asking Lightning for its last step"):
            trainer = loop.trainer
            # Lightning counts a step for each optimizer.
            if trainer.max_steps > 0 or math.isfinite(trainer.num_training_batches):
                total = trainer.estimated_stepping_batches
                if len(trainer.optimizers) == 1 and math.isfinite(total):
                    probe.beat.total = max(0, int(total))
        return result

    def end(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        with probe.guard("asking Lightning why it stops"):
            trainer = loop.trainer
            is_meant = trainer.should_stop and (trainer.early_stopping_callbacks or _is_timed(trainer))
            probe.beat.end_loop(trainer.global_step, bool(is_meant))
        return original(loop, *args, **kwargs)

    for package in ("lightning.fabric", "lightning_fabric"):
        probe.patch_method(
            f"{package}.plugins.environments.slurm", "SLURMEnvironment", "__init__", slurm_environment
        )
    for package in ("lightning.pytorch", "pytorch_lightning"):
        probe.patch_method(f"{package}.loops.fit_loop", "_FitLoop", "on_run_start", start)
        probe.patch_method(f"{package}.loops.fit_loop", "_FitLoop", "on_run_end", end)
        fit = methods.advice(probe, "lightning", "ckpt_path", searches=(f"{package}.tuner",))
        probe.patch_method(f"{package}.trainer.trainer", "Trainer", "fit", fit)


def _is_timed(trainer: Any) -> bool:
    return any(type(callback).__name__ == "Timer" for callback in trainer.callbacks)
