"""Imports the DINOv2 checkout, which by itself refuses to train without xformers."""

from __future__ import annotations

import os
import sys
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

import plain_ops

_MODULES = ("xformers", "xformers.ops")


def find_xformers() -> tuple[Any, str]:
    """`xformers.ops`, or None and the reason."""
    if "XFORMERS_DISABLED" in os.environ:  # upstream's own switch
        return None, "XFORMERS_DISABLED is set"
    try:
        return import_module("xformers.ops"), ""
    except Exception as error:  # a build for another torch fails in many ways
        return None, f"{type(error).__name__}: {error}"


def load(xformers: Any = None) -> Any:
    """Upstream's training module, with `plain_ops` in place of xformers. See `fused_ops` for the way back."""
    offered = ModuleType("xformers.ops")
    vars(offered).update(fmha=plain_ops.fmha)
    if hasattr(xformers, "SwiGLU"):  # a base class, so it cannot be chosen later
        vars(offered).update(SwiGLU=xformers.SwiGLU)
    real = {name: sys.modules[name] for name in _MODULES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_MODULES, offered))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "xFormers is")  # `fused_ops` logs what is really used
            upstream = import_module("dinov2.train.train")
    finally:
        for name in _MODULES:
            del sys.modules[name]
        sys.modules.update(real)
    use(plain_ops, "memory_efficient_attention", "unbind", "fmha", "scaled_index_add", "index_select_cat")
    return upstream


def use(ops: Any, *names: str) -> None:
    """Make upstream's layers call these operations of `ops`."""
    for layer in ("attention", "block"):
        module = import_module(f"dinov2.layers.{layer}")
        vars(module).update({name: getattr(ops, name) for name in names}, XFORMERS_AVAILABLE=True)
