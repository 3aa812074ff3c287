"""The catalogue of remedies: what each means, who applies it, and whether it changes the numerics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from launcher.util.errors import UsageError, nearest

Value = bool | float | str
Remedies = dict[str, Value]


@dataclass(frozen=True)
class Remedy:
    """A change to how the trainer runs that may cure a failure, such as a lower learning rate."""

    meaning: str  # `{}` stands for the value
    by: Literal["probe", "environment", "scheduler"]  # who applies it, unless a recipe maps it
    numerics: bool = False
    kind: type = bool  # a float is a factor, and two of them multiply
    opposite: str = ""  # the meaning of `false`
    env: dict[str, str] = field(default_factory=dict)
    replaces: str = ""  # another remedy, which this one switches off
    once: bool = False  # holds for a single attempt
    staged: bool = False  # holds only for the stage that failed, where the probe applies it
    on_demand: bool = False  # acts only if the fault comes again, so it is no doubt if it never does


CATALOGUE = {
    "lr_scale": Remedy("learning rate ×{}", "probe", numerics=True, kind=float, staged=True),
    "bf16": Remedy("bf16 in place of fp16", "probe", numerics=True),
    "fp32": Remedy("fp32 in place of half precision", "probe", numerics=True, replaces="bf16"),
    "drop_bad_updates": Remedy(
        "no update from a batch whose gradients are not finite", "probe", numerics=True, on_demand=True
    ),
    "skip_bad_samples": Remedy("unreadable training samples skipped", "probe", numerics=True, on_demand=True),
    "trust_own_checkpoints": Remedy(
        "this run's own checkpoints loaded without weights_only", "probe", on_demand=True
    ),
    "even_loaders": Remedy("every rank's training loader cut to the shortest", "probe", numerics=True),
    "skip_batches": Remedy("no updates from the batches of steps {}", "probe", True, str, staged=True),
    "find_unused_parameters": Remedy(
        "DDP's search for unused parameters on", "probe", opposite="DDP's search for unused parameters off"
    ),
    "static_graph": Remedy("DDP's static graph on", "probe", opposite="DDP's static graph off"),
    "non_reentrant": Remedy("non-reentrant activation checkpointing", "probe"),
    "ddp": Remedy("DDP in place of DataParallel", "probe", numerics=True),
    "one_device": Remedy("one device in place of DataParallel", "probe", numerics=True, replaces="ddp"),
    "expandable_segments": Remedy(
        "expandable CUDA memory segments",
        "environment",
        env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ),
    "recompute": Remedy("activations of repeated blocks recomputed in the backward pass", "probe"),
    "micro_batch": Remedy("micro-batch ×{}, accumulated to the same batch", "probe", True, float),
    "loader_workers": Remedy("data loader workers ×{}", "probe", kind=float),
    "more_memory": Remedy("job memory ×{}", "scheduler", kind=float),
    "plain_attention": Remedy("plain attention in place of fused kernels", "probe", numerics=True),
    "cudnn_off": Remedy("cuDNN off", "probe", numerics=True),
    "launch_blocking": Remedy(
        "blocking CUDA launches, to find the line",
        "environment",
        env={"CUDA_LAUNCH_BLOCKING": "1"},
        once=True,
    ),
    "nccl_p2p_off": Remedy("NCCL's peer-to-peer transport off", "environment", env={"NCCL_P2P_DISABLE": "1"}),
    "timeout_scale": Remedy("time-out of collectives and the store ×{}", "probe", kind=float),
}
ON_DEMAND = frozenset(name for name, remedy in CATALOGUE.items() if remedy.on_demand)


def lookup(name: str) -> Remedy:
    """A ledger of another release may name a remedy that this one lacks."""
    return CATALOGUE.get(name) or Remedy(name + ":{}", "probe", numerics=True, opposite=f"{name}:false")


def check_name(name: str) -> None:
    if name not in CATALOGUE:
        hint = nearest(name, CATALOGUE) or f" The remedies are: {', '.join(CATALOGUE)}."
        raise UsageError(f"There is no remedy {name!r}.{hint}")


def parse(words: Iterable[str]) -> Remedies:
    """`["fp32", "lr_scale:0.5"]`, as `apply=` and the ladders spell remedies."""
    remedies: Remedies = {}
    for word in words:
        name, _, text = word.partition(":")
        check_name(name)
        remedies[name] = _value(name, text.strip())
    return remedies


def _value(name: str, text: str) -> Value:
    remedy = CATALOGUE[name]
    if remedy.kind is str:
        first, _, last = text.partition("-")
        if first.isdecimal() and last.isdecimal():
            return text
        raise UsageError(f"The remedy {name} takes a range of steps, as in {name}:100-200.")
    if remedy.kind is float:
        try:
            factor = float(text)
        except ValueError:
            factor = math.nan
        if 0 < factor < math.inf or (factor == 0 and name == "loader_workers"):
            return factor
        raise UsageError(f"The remedy {name} takes a positive factor, as in {name}:0.5.")
    if text.lower() in ("", "true"):
        return True
    if text.lower() == "false" and remedy.opposite:
        return False
    raise UsageError(f"The remedy {name} does not take the value {text!r}.")


def _text(value: Value) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def spell(remedies: Remedies) -> list[str]:
    """The inverse of `parse`."""
    return [name if value is True else f"{name}:{_text(value)}" for name, value in remedies.items()]


def describe(remedies: Remedies) -> list[str]:
    return [
        lookup(name).opposite if value is False else lookup(name).meaning.format(_text(value))
        for name, value in remedies.items()
    ]


def numerical(remedies: Remedies) -> Remedies:
    """The remedies that change the numerics, so that the result differs from the plain command's."""
    return {name: value for name, value in remedies.items() if lookup(name).numerics}


def staged(remedies: Remedies) -> Remedies:
    return {name: value for name, value in remedies.items() if lookup(name).staged}


def combine(base: Remedies, added: Remedies) -> Remedies:
    """`base` with `added` on top. Two factors for the same remedy are multiplied."""
    combined = dict(base)
    for name, value in added.items():
        earlier = base.get(name)
        factors = isinstance(earlier, float) and isinstance(value, float)
        combined[name] = float(earlier or 0) * float(value) if factors else value
        if CATALOGUE[name].replaces:
            combined.pop(CATALOGUE[name].replaces, None)
    return combined
