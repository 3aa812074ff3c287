"""Support for DeepSpeed. Its engine scales the loss, skips updates and swaps parameters, so it is patched."""

from __future__ import annotations

import functools
from typing import Any

from ..core import Probe
from ..model import fingerprints
from ..remedies.precision import rule_out_bf16

_ENGINE = "deepspeed.runtime.engine", "DeepSpeedEngine"
_HALF_SECTIONS = ("fp16", "bf16", "bfloat16", "torch_autocast", "amp")
_OWN_FORMAT = "without ZeRO's optimizer, DeepSpeed cannot load a half-precision checkpoint in fp32"
_FP16_ENGINE = (
    "DeepSpeed's fp16 has its own loss scaling and checkpoints, and scripts cast their inputs to it"
)


def install(torch: Any, probe: Probe) -> None:
    steps, halves = probe.steps, (torch.float16, torch.bfloat16)

    def configure(original: Any, config: Any, settings: dict[str, Any]) -> None:
        with probe.guard("setting DeepSpeed's precision"):
            if sections := [name for name in _HALF_SECTIONS if (settings.get(name) or {}).get("enabled")]:
                probe.fact("half_precision")
                if not any("bf" in f"{name} {settings[name].get('dtype')}" for name in sections):
                    rule_out_bf16(probe, _FP16_ENGINE)
                if probe.remedies.get("fp32"):
                    for name in (*sections, "data_types", "communication_data_type"):
                        settings.pop(name, None)  # this is DeepSpeed's own copy of the settings
                    probe.applied("fp32")
        original(config, settings)

    def construct(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        with probe.guard("setting DeepSpeed's precision"):
            model = kwargs["model"] if "model" in kwargs else args[1]
            if probe.remedies.get("fp32") and any(each.dtype in halves for each in model.parameters()):
                model.float()
        # Older releases step the optimizer once, to make its state.
        was_in_step, steps.in_step = steps.in_step, True
        try:
            original(engine, *args, **kwargs)
        finally:
            steps.in_step = was_in_step
        with probe.guard("following DeepSpeed's engine"):
            _adopt(engine, probe)

    def forward(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        def widened(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) and value.dtype in halves else value

        if probe.remedies.get("fp32"):  # scripts halve their inputs as their own settings say
            args, kwargs = tuple(map(widened, args)), {name: widened(each) for name, each in kwargs.items()}
        return original(engine, *args, **kwargs)

    def backward(original: Any, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if not probe.active or steps.in_backward:
            return original(engine, loss, *args, **kwargs)
        share = 1 / engine.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1.0
        return steps.backward(loss, share, functools.partial(original, engine, loss, *args, **kwargs))

    def model_step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        skipped = engine.skipped_steps
        result = steps.take(_inner(engine), functools.partial(original, engine, *args, **kwargs))
        with probe.guard("counting DeepSpeed's skipped steps"):
            if probe.watch.skips.scaler is None:
                scale = getattr(engine.optimizer, "cur_scale", 1.0)
                probe.watch.skips.note(probe.step, engine.skipped_steps > skipped, float(scale))
        return result

    probe.patch_method("deepspeed.runtime.config", "DeepSpeedConfig", "_initialize_params", configure)
    probe.patch_method(*_ENGINE, "__init__", construct)
    probe.patch_method(*_ENGINE, "forward", forward)
    probe.patch_method(*_ENGINE, "scale", steps.scale)
    probe.patch_method(*_ENGINE, "backward", backward)
    probe.patch_method(*_ENGINE, "_take_model_step", model_step)


def _inner(engine: Any) -> Any:
    """The torch optimizer, which has the master weights."""
    return engine.basic_optimizer or engine.optimizer


def _adopt(engine: Any, probe: Probe) -> None:
    probe.unsupported["autosave"] = "DeepSpeed's engine cannot be run dry"
    probe.unsupported["drop_bad_updates"] = "DeepSpeed's engine updates its parts one by one"
    probe.replicas.are_shards |= bool(engine.zero_optimization())
    if shards := getattr(engine.optimizer, "fp32_partitioned_groups_flat", None):  # ZeRO-3
        fingerprints.swapped_in[_inner(engine)] = shards
    is_zero = type(engine.optimizer).__name__.startswith("DeepSpeedZeroOptimizer")
    if engine.basic_optimizer and not is_zero and (engine.fp16_enabled() or engine.bfloat16_enabled()):
        probe.unsupported["fp32"] = _OWN_FORMAT
