"""Finds a model's repeated blocks, whose activations the remedy `recompute` can drop."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

NO_BLOCKS = "the model has no repeated blocks"
CHECKPOINTED = "its blocks are checkpointed already"
COMPILED = "the model is compiled, and a recomputation would change its kernels and so its results"


def find(model: Any) -> list[Any]:
    """The outermost modules that have a sibling of their kind, but a stage's blocks rather than the stage."""
    if is_compiled(model):
        return []
    children = [child for child in _children(model) if not is_compiled(child)]
    kinds = Counter(map(_kind, children))
    found = []
    for child in children:
        inner = find(child)
        is_repeated = kinds[_kind(child)] > 1 and _can_be_block(child)
        # Named twins may be whole networks, such as a teacher and its student.
        is_group = _is_stage(child, inner) if _is_list(model) else bool(inner)
        found += [child] if is_repeated and not is_group else inner
    return found


def obstacle(models: list[Any]) -> str | None:
    """Why none of these models has a block that could be recomputed. Some may be parts of others."""
    modules = sys.modules["torch"].nn.Module.modules
    wrappers = (part for model in models for part in modules(model) if is_compiled(part))
    compiled = {id(part) for wrapper in wrappers for part in modules(wrapper)}
    inner = {id(part) for model in models for part in modules(model) if part is not model}
    found = [block for model in models if id(model) not in inner for block in find(model)]
    found = [block for block in found if id(block) not in compiled]
    if not found:
        return COMPILED if compiled else NO_BLOCKS
    # transformers' mark
    return CHECKPOINTED if all(vars(block).get("gradient_checkpointing") for block in found) else None


def is_compiled(module: Any) -> bool:
    is_scripted = isinstance(module, sys.modules["torch"].jit.ScriptModule)
    return is_scripted or "_orig_mod" in module._modules or bool(vars(module).get("_compiled_call_impl"))


def _children(module: Any) -> list[Any]:
    """With repeats, as a model may share one block between its layers, and without FSDP1's wrappers."""
    children = (child for child in module._modules.values() if child is not None)
    return [child._modules.get("_fsdp_wrapped_module", child) for child in children]


def _is_list(module: Any) -> bool:
    nn = sys.modules["torch"].nn
    return isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))


def _kind(module: Any) -> Any:
    """A Sequential is known by its parts. FSDP2 makes a class for each module, but under one name."""
    is_plain = type(module) is sys.modules["torch"].nn.Sequential
    return tuple(map(_kind, _children(module))) if is_plain else type(module).__qualname__


def _can_be_block(module: Any) -> bool:
    """A single layer saves little but its input, a list is never called, and DDP must not run twice."""
    forward = type(module).forward
    origin = getattr(forward, "__module__", "")
    is_layer = not module._modules and origin.startswith("torch.")
    is_wrapper = origin.startswith(("torch.distributed.", "torch.nn.parallel."))
    is_callable = forward is not sys.modules["torch"].nn.Module.forward
    return is_callable and not is_layer and not is_wrapper and _size(module) > 0


def _is_stage(module: Any, inner: list[Any]) -> bool:
    """Whether most of it is a list of blocks. A layer's attention heads or experts do not make it one."""
    lists = filter(_is_list, [module, *_children(module)])
    listed = {id(member) for each in lists for member in _children(each)}
    return 2 * sum(_size(block) for block in inner if id(block) in listed) > _size(module)


def _size(module: Any) -> int:
    """Its weights. Under FSDP1 they are plain attributes."""
    torch = sys.modules["torch"]
    parts = torch.nn.Module.modules(module)
    values = (value for part in parts for value in (*part._parameters.values(), *vars(part).values()))
    return sum(max(1, value.numel()) for value in values if isinstance(value, torch.Tensor))
