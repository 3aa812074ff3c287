"""Helpers that wrap another library's functions, if the installed version has them.

An `advice` is the function that runs in place of the original. It gets the original as its first argument. To
pickle, cloudpickle and TorchScript, a wrapper passes for the original.

Of the names that the probe patches, torch 2.0 lacks `MixedPrecisionPolicy`, `split_group`, the cuDNN
attention switch and `enable_autograd_cache`, and has `GradScaler` in `cuda.amp`.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from typing import Any, Callable


def around(owner: Any, name: str, advice: Callable[..., Any]) -> bool:
    """Make `owner.name(...)` call `advice(original, ...)`. False if there is no such function."""
    original = getattr(owner, name, None)
    if owner is None or original is None:
        return False
    wrapper = _wrap(original, advice)
    wrapper.__prepare_scriptable__ = lambda: original
    if inspect.ismodule(owner):  # pickle looks a function up by these, and `os._exit` names `posix`
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins and (operator := builtins._find_builtin(original)):
        builtins._register_builtin(wrapper, operator)
    setattr(owner, name, wrapper)
    return True


def _wrap(original: Any, advice: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return advice(original, *args, **kwargs)

    return wrapper


def around_users_method(cls: Any, name: str, advice: Callable[..., Any]) -> None:
    """Like `around`, for a class that the user may have defined. A method is wrapped only once.

    cloudpickle may copy such a class with all that its methods refer to, which must not include the probe.
    """
    method = getattr(cls, name)
    if not _is_advised(inspect.unwrap(method, stop=_is_advised)):
        setattr(cls, name, functools.wraps(method)(_forward(_Advised(advice, method))))


class _Advised(functools.partial):
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the bare method: the probe cannot be pickled, and may be absent where it is loaded."""
        return copy.copy, self.args


def _forward(target: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return wrapper


def _is_advised(function: Any) -> bool:
    is_wrapper = getattr(function, "__code__", None) is wrapper_codes()[1]
    return is_wrapper and isinstance(function.__closure__[0].cell_contents, _Advised)


@functools.lru_cache(maxsize=None)
def wrapper_codes() -> tuple[Any, Any]:
    """The code objects that all our wrappers share."""
    return _wrap(print, print).__code__, _forward(print).__code__


def around_everywhere(module: Any, name: str, advice: Callable[..., Any]) -> bool:
    """Like `around`, but also patches the modules that have already run `from module import name`."""
    original = getattr(module, name, None)
    if not around(module, name, advice):
        return False
    _replace_imported([(name, original, getattr(module, name))])
    return True


def pin(owner: Any, setter: str, value: Any) -> None:
    """Call `owner.setter(value)`, and make every later call set that value too, whatever it asks for."""
    if around(owner, setter, lambda original, _wanted: original(value)):
        getattr(owner, setter)(value)


class Patches:
    """A set of patches that can be taken back, also from the modules that have imported a patched name."""

    def __init__(self) -> None:
        self.active = True
        self._made: list[tuple[Any, str, Any, Any]] = []  # the owner, the name, the original, the wrapper

    def add(self, owner: Any, name: str, advice: Callable[..., Any]) -> None:
        def while_active(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Someone may hold on to the wrapper.
            return advice(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        original = getattr(owner, name, None)
        if self.active and around(owner, name, while_active):
            self._made.append((owner, name, original, getattr(owner, name)))

    def spread(self) -> None:
        """Also patch the modules that have run `from module import name`."""
        _replace_imported([(name, original, wrapper) for _, name, original, wrapper in self._made])

    def undo(self) -> None:
        self.active = False
        for owner, name, original, wrapper in reversed(self._made):
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)
        _replace_imported([(name, wrapper, original) for _, name, original, wrapper in self._made])
        self._made.clear()


def _replace_imported(swaps: list[tuple[str, Any, Any]]) -> None:
    """In every module that has one of these names with its old value, give it the new one."""
    wanted = {name for name, _, _ in swaps}
    for module in list(sys.modules.values()):
        # Not getattr or vars, which would make a lazy module load itself.
        if issubclass(type(module), type(sys)):
            names = object.__getattribute__(module, "__dict__")
            for name, old, new in swaps if not names.keys().isdisjoint(wanted) else ():
                if names.get(name) is old:
                    names[name] = new
