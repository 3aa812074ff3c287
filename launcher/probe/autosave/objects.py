"""Tells what kind of state an object is, lists its members and changes them.

None of it runs the script's code: no property, `__getattr__` or `__setattr__`.
"""

from __future__ import annotations

import ctypes
import enum
import inspect
import io
import os
import sys
from ast import literal_eval
from collections import OrderedDict, deque
from contextlib import suppress
from functools import lru_cache
from types import FrameType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any

from ...shared.paths import PACKAGE, is_installed, is_under
from .. import call_stack
from ..model import fingerprints
from . import position, randomness
from .trackers import TRACKERS

PLAIN = frozenset((type(None), bool, int, float, str))

VIEW = "view"  # a tensor or an array
BYTES = "bytes"  # such as a checkpoint in memory
RANDOM = "random"
ATOM = "atom"  # immutable, but not one of JSON's types
SEQUENCE = "sequence"
MAPPING = "mapping"
OBJECT = "object"  # anything else that has members
OPAQUE = "opaque"  # left as the fast-forward leaves it

_SEQUENCES = (list, tuple, deque, set)
# Their objects hold the state of a process or a service, or data that training does not change.
_OPAQUE_PACKAGES = (
    *(__package__.partition(".")[0], *TRACKERS),
    *("tqdm", "rich", "loguru", "omegaconf", "hydra", "matplotlib", "PIL", "fsspec", "psutil", "google"),
    *("pandas", "pyarrow", "datasets", "tokenizers", "scipy", "sympy", "numpy", "yaml", "requests"),
)
_TORCH_WITH_STATE = (
    *("torch.nn.", "torch.optim.", "torch.amp.grad", "torch.cuda.amp.grad", "torch.ao."),
    "torch.distributed.algorithms.",  # DDP's communication hooks
)
_TORCH_DATA = ("dataset", "sampler", "distributed")
_STANDARD_WITH_STATE = ("argparse.Namespace", "types.SimpleNamespace", "collections.")
_MODULE_STATE = ("_modules", "_parameters", "_buffers", "training", "_comm_hooks")
_LARGEST_KEY = 2**40  # a larger one is an `id`, which differs in each process


def roots(datasets: dict[str, Any]) -> dict[str, Any]:
    """Where the walk begins: the script's frames, the globals of its own modules, and its data sets."""
    found: dict[str, Any] = {
        name: frame if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_locals
        for name, frame in position.frames().items()
    }
    return {**found, **users_modules(), **datasets}


def users_modules() -> dict[str, dict[str, Any]]:
    """The globals of the script's own modules."""
    spaces = {name: vars(module) for name, module in list(sys.modules.items()) if type(module) is ModuleType}
    return {name: space for name, space in spaces.items() if _is_users(space.get("__file__"))}


@lru_cache(maxsize=None)
def _is_users(file: str | None) -> bool:
    return bool(file and os.path.isfile(file) and not (is_installed(file) or is_under(file, str(PACKAGE))))


def _file_of(kind: type) -> str | None:
    return getattr(sys.modules.get(kind.__module__), "__file__", None)


def kind_of(value: Any) -> str:
    kind: Any = type(value)
    if kind is FunctionType:
        return OBJECT if _is_users(value.__code__.co_filename) else OPAQUE
    if issubclass(kind, type):
        return OBJECT if _is_users(_file_of(value)) and not issubclass(value, enum.Enum) else OPAQUE
    return _kind_of_type(kind)


@lru_cache(maxsize=4096)
def _kind_of_type(kind: type) -> str:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    if issubclass(kind, (torch.Tensor, getattr(numpy, "ndarray", ()))):
        return VIEW
    if kind in (bytes, bytearray, io.BytesIO):
        return BYTES
    if randomness.is_generator(kind):
        return RANDOM
    numbers = (numpy.number, numpy.bool_) if numpy else ()
    if issubclass(kind, (enum.Enum, torch.dtype, torch.device, torch.Size, *numbers)):
        return ATOM
    if kind in (FrameType, GeneratorType) or issubclass(kind, (torch.nn.Module, torch.optim.Optimizer)):
        return OBJECT
    if kind not in (dict, *_SEQUENCES) and not _may_hold_state(kind):
        return OPAQUE
    return MAPPING if issubclass(kind, dict) else SEQUENCE if issubclass(kind, _SEQUENCES) else OBJECT


def _may_hold_state(kind: type) -> bool:
    module, name = str(kind.__module__), f"{kind.__module__}.{kind.__qualname__}"
    package = module.partition(".")[0]
    if any(base.__name__ == "_BaseDataLoaderIter" for base in kind.__mro__) or issubclass(kind, ModuleType):
        return False
    if package == "torch":
        is_data = module.startswith("torch.utils.data.") and module.endswith(_TORCH_DATA)
        return is_data or name.startswith(_TORCH_WITH_STATE) or name.endswith(("GradScaler", ".DataLoader"))
    return name.startswith(_STANDARD_WITH_STATE) or not (
        package in _OPAQUE_PACKAGES or (package != "__main__" and position.is_standard(_file_of(kind)))
    )


def items_of(collection: Any) -> list[Any]:
    """The elements of a sequence, or the values of a mapping."""
    if issubclass(type(collection), dict):
        return list(dict.values(collection))
    return list(_base(collection).__iter__(collection))


def _base(sequence: Any) -> Any:
    return next(base for base in _SEQUENCES if issubclass(type(sequence), base))


def members(value: Any) -> dict[str, Any]:
    """The members of a sequence, mapping or object, by names that are the same in every process.

    One whose name begins with `#` cannot be added or replaced, only changed in place.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return {name: dict.__getitem__(value, key) for name, key in _keys(value).items()}
    if issubclass(kind, _SEQUENCES):
        return {str(index): item for index, item in enumerate(items_of(value))}
    if kind in (FrameType, GeneratorType):
        frame = getattr(value, "gi_frame", value)
        return dict(call_stack.variables(frame)) if frame else {}
    if kind is FunctionType:
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        mutable = {f"#{place}": item for place, item in enumerate(defaults) if type(item) not in PLAIN}
        return {
            **vars(value),
            **mutable,
            **{name: cell.cell_contents for name, cell in _cells(value).items()},
        }
    found = {
        name: item for name, item in _attributes(value).items() if type(name) is str and name[:2] != "__"
    }
    torch = sys.modules["torch"]
    if issubclass(kind, torch.Tensor):  # what the script has attached to it, and not what torch has
        is_plain = kind in (torch.Tensor, torch.nn.Parameter)
        return {name: item for name, item in found.items() if is_plain and name[0] != "_"}
    if issubclass(kind, torch.jit.ScriptModule):  # native code has its tensors
        return {f"#{name}": tensor for name, tensor in (*value.named_parameters(), *value.named_buffers())}
    if issubclass(kind, torch.nn.Module):
        # The other attributes of DDP and FSDP describe their communication, which starts afresh.
        if kind.__module__.startswith(("torch.distributed.", "torch.nn.parallel.")):
            return {name: found[name] for name in _MODULE_STATE if name in found}
        return {name: item for name, item in found.items() if "_hooks" not in name}
    if issubclass(kind, torch.optim.Optimizer) and "state" in found and "param_groups" in found:
        state, owners = found.pop("state"), enumerate(fingerprints.parameters(value))
        found.update({f"state of {index}": state[owner] for index, owner in owners if owner in state})
        found.update({f"state of {key!r}": item for key, item in state.items() if type(key) is str})
    return found


def _keys(mapping: Any) -> dict[str, Any]:
    """The keys by their names: a literal, or else the key's place."""
    keys = list(OrderedDict.keys(mapping) if issubclass(type(mapping), OrderedDict) else dict.keys(mapping))
    return {
        ascii(key) if _is_literal(key) else f"#{place}": key
        for place, key in enumerate(keys)
        if not (type(key) is str and key[:2] == "__")
    }


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    return type(key) is str or key is None or (type(key) in PLAIN and abs(key) < _LARGEST_KEY)


def _cells(function: Any) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it is empty
            _ = cell.cell_contents
            cells[name] = cell
    return cells


def _attributes(value: Any) -> dict[str, Any]:
    if issubclass(type(value), type):
        return dict(type.__getattribute__(value, "__dict__"))
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    kind: Any = type(value)
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@lru_cache(maxsize=4096)
def _slots(kind: type) -> dict[str, Any]:
    fields = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: field for name, field in fields if type(field) is MemberDescriptorType}


def assign(holder: Any, changes: dict[str, Any]) -> None:
    """Set some members of a mapping or an object."""
    kind: Any = type(holder)
    keys = _keys(holder) if issubclass(kind, dict) and changes else {}
    for name, value in changes.items():
        if issubclass(kind, dict):
            if name in keys or name[0] != "#":
                _dict_type(holder).__setitem__(
                    holder, keys[name] if name in keys else literal_eval(name), value
                )
        elif kind in (FrameType, GeneratorType):
            _set_variable(getattr(holder, "gi_frame", holder), name, value)
        elif name[0] == "#":
            continue
        elif kind is FunctionType and name in _cells(holder):
            _cells(holder)[name].cell_contents = value
        elif issubclass(kind, type):
            type.__setattr__(holder, name, value)
        elif name.startswith("state of "):
            key = literal_eval(name.rpartition(" of ")[2])
            holder.state[fingerprints.parameters(holder)[key] if type(key) is int else key] = value
        elif name in _slots(kind):
            _slots(kind)[name].__set__(holder, value)
        else:
            object.__getattribute__(holder, "__dict__")[name] = value


def remove(mapping: Any, names: list[str]) -> None:
    keys = _keys(mapping) if names else {}
    for name in names:
        _dict_type(mapping).__delitem__(mapping, keys[name])


def _dict_type(mapping: Any) -> Any:
    return OrderedDict if issubclass(type(mapping), OrderedDict) else dict


def _set_variable(frame: Any, name: str, value: Any) -> None:
    if frame is not None:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):  # `f_locals` is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def refill(sequence: Any, items: list[Any]) -> Any:
    """Give a sequence these elements. For a tuple, the result is a new one."""
    base = _base(sequence)
    if base is tuple:
        return tuple.__new__(type(sequence), items)
    base.clear(sequence)
    (set.update if base is set else base.extend)(sequence, items)
    return sequence


def type_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_type(name: str) -> Any:
    """The class with this `type_name`, if its module is loaded. Nothing is imported."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def encode_atom(value: Any) -> Any:
    if isinstance(value, enum.Enum):  # a combination of flags has no name to look up
        return value.value if isinstance(value, enum.Flag) else value.name
    if isinstance(value, tuple):
        return list(value)
    return value.tobytes().hex() if hasattr(value, "tobytes") else str(value)


def decode_atom(kind: Any, data: Any) -> Any:
    torch = sys.modules["torch"]
    if issubclass(kind, enum.Enum):
        return kind(data) if issubclass(kind, enum.Flag) else kind[data]
    if kind is torch.dtype:
        return getattr(torch, data.rpartition(".")[2])
    if kind in (torch.device, torch.Size):
        return kind(data)
    return sys.modules["numpy"].frombuffer(bytes.fromhex(data), kind)[0]
