"""Whether an object is a checkpoint, and a healthy one. It may be live, or a stand-in read from disk."""

from __future__ import annotations

import re
import zlib
from typing import Any, Callable, NamedTuple

NAN = "nan"
INF = "inf"

_WEIGHT = re.compile(r"(^|[._])(weight|bias)(_(g|v|orig|[ih]h\w*))?$|flat_param$")
_MODEL = re.compile(
    r"(^|_)(model|state_dict|net|network|module|student|teacher|ema|param|parameter|weight)s?"
    r"(_?(state|dict|state_dict|sd|ema|.))?$",
    re.I,
)
_BARE_WEIGHTS = {"w", "W", "weight", "weights", "param", "params", "theta", "model"}
_STEPS = ("global_step", "step", "iteration", "iter", "iter_num")
_MOST_DEPTH = 64
# A longer list or a larger dict is data, and not worth the time.
_MOST_ITEMS = 1000
_MOST_KEYS = 100_000

# What a tensor is to a checkpoint, from the surest to the least sure.
_PARAMETER, _OPTIMIZER, _NAMED_WEIGHT, _IN_MODEL, _OTHER = range(5)


class Verdict(NamedTuple):
    weights: bool = False
    optimizer: bool = False
    outline: int = 0
    healthy: bool = True
    step: int | None = None  # by the checkpoint's own account


class _Entry(NamedTuple):
    name: str
    role: int
    tensor: Any


class Contents:
    """The tensors in an object. `tensor_type` needs only `requires_grad` and `is_leaf`."""

    def __init__(self, root: Any, tensor_type: type) -> None:
        self._tensor_type = tensor_type
        self._entries: list[_Entry] = []
        self._seen: set[int] = set()
        self.optimizer = False
        top = root if isinstance(root, dict) else {}
        self._step = next((top[key] for key in _STEPS if type(top.get(key)) is int), None)
        self._counts = self._step is not None or "epoch" in top
        self._visit(root, "", _OTHER, 0)
        model = [
            entry.name for entry in self._entries if entry.role in (_PARAMETER, _NAMED_WEIGHT, _IN_MODEL)
        ]
        self.weights = bool(model) or (self.optimizer and self._has(_OTHER))
        self._outline = zlib.crc32(repr((model, self.optimizer)).encode())

    @property
    def is_checkpoint(self) -> bool:
        return self.weights or self.optimizer

    @property
    def tensors(self) -> list[Any]:
        return [entry.tensor for entry in self._entries]

    def judge(self, flaw: Callable[[Any], str | None], finite_now: Callable[[], bool | None]) -> Verdict:
        """`flaw` gives NAN, INF or None for a tensor. `finite_now` tells of the parameters in training."""
        healthy = True
        doubts = []
        for entry in self._entries:
            if found := flaw(entry.tensor):
                if entry.role <= _OPTIMIZER or (entry.role == _NAMED_WEIGHT and found == NAN):
                    healthy = False
                    break
                doubts.append((entry, found))
        # A state dict does not tell parameters from buffers, and a mask or a best score may be infinite.
        if healthy and doubts:
            finite = finite_now()
            healthy = all(self._is_harmless(*doubt) for doubt in doubts) if finite is None else finite
        return Verdict(self.weights, self.optimizer, self._outline, healthy, self._step)

    def _is_harmless(self, entry: _Entry, found: str) -> bool:
        if entry.role == _NAMED_WEIGHT:
            return entry.name.endswith("bias")  # an attention mask often has this name
        return found == INF or entry.role == _OTHER or self._has(_NAMED_WEIGHT) or self._has(_PARAMETER)

    def _has(self, role: int) -> bool:
        return any(entry.role == role for entry in self._entries)

    def _visit(self, value: Any, name: str, role: int, depth: int) -> None:
        if isinstance(value, self._tensor_type):
            tensor: Any = value
            trained = role != _OPTIMIZER and tensor.requires_grad and tensor.is_leaf
            self._entries.append(_Entry(name, _PARAMETER if trained else role, value))
            return
        if isinstance(value, (str, bytes, int, float, type)) or callable(value) and not _is_module(value):
            return
        if depth > _MOST_DEPTH or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, (list, tuple)):
            for index, item in enumerate(value if len(value) <= _MOST_ITEMS else ()):
                self._visit(item, f"{name}.{index}", role, depth + 1)
        elif isinstance(value, dict):
            self._visit_fields(value if len(value) <= _MOST_KEYS else {}, name, role, depth + 1)
        elif _is_module(value):
            self._visit(value.__dict__["_parameters"], name, _PARAMETER, depth + 1)
            self._visit(value.__dict__.get("_modules"), name, _IN_MODEL, depth + 1)
        elif type(value) is not type(re) and isinstance(getattr(value, "__dict__", None), dict):
            self._visit_fields(value.__dict__, name, role, depth + 1)

    def _visit_fields(self, fields: dict[Any, Any], name: str, role: int, depth: int) -> None:
        if "state" in fields and "param_groups" in fields:
            self.optimizer = True
            self._visit(fields["state"], name, _OPTIMIZER, depth)
            return
        if role > _IN_MODEL and self._is_state_dict(fields):
            role = _IN_MODEL
        for key, value in dict.items(fields):
            inner = role
            if role >= _IN_MODEL and isinstance(key, str):
                if not isinstance(value, self._tensor_type):
                    inner = _IN_MODEL if _MODEL.search(key) else role
                elif _WEIGHT.search(key) if role == _IN_MODEL else self._counts and key in _BARE_WEIGHTS:
                    inner = _NAMED_WEIGHT
            self._visit(value, f"{name}.{key if isinstance(key, (str, int)) else ''}", inner, depth)

    def _is_state_dict(self, fields: dict[Any, Any]) -> bool:
        weights = [key for key in fields if isinstance(key, str) and _WEIGHT.search(key)]
        # A data set may have a `weight` too, but among other things and with no dot in its name.
        return "_metadata" in getattr(fields, "__dict__", ()) or (
            bool(weights) and (len(weights) == len(fields) or any("." in key for key in weights))
        )


def _is_module(value: Any) -> bool:
    fields = getattr(value, "__dict__", None)
    return isinstance(fields, dict) and "_parameters" in fields
