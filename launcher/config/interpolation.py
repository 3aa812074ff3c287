"""Fills in `${key}`, `${oc.env:NAME}` and `${now:FORMAT}` in the settings.

The grammar is OmegaConf's, but the look-up is ours. OmegaConf evaluates a key again at each mention and has
no limit, so ten lines that each mention the previous one ten times would never finish.
"""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec
from omegaconf import MISSING
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from launcher.config import hydra_private
from launcher.config.settings import Settings
from launcher.config.tree import Tree, as_text, merge
from launcher.util.yamlfile import Text, error_at

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 100_000
_Path = tuple[str, ...]


class _TooLarge(Exception):
    pass


class _NotFound(LookupError):
    pass


def resolve(tree: Tree, now: datetime) -> Tree:
    """Fill in every `Text` in the tree. Plain strings come from a saved plan, and were filled in already."""
    interpolator = _Interpolator(merge(msgspec.to_builtins(Settings()), tree), now)
    return {key: _resolve(value, (key,), interpolator) for key, value in tree.items()}


def _resolve(value: Any, path: _Path, interpolator: "_Interpolator") -> Any:
    if not _is_template(value):
        return _map(value, lambda item, key: _resolve(item, (*path, key), interpolator))
    try:
        return as_text(interpolator.fill(value, path), value.origin)
    except _TooLarge:
        reason = f"${{…}} may expand to {MAX_CHARACTERS:,} characters and {MAX_VALUES:,} values in all."
    except (OmegaConfBaseException, LookupError, TypeError, ValueError, RecursionError) as error:
        if path[0] == "setup":  # a shell line: its ${HOME} is the shell's to expand
            return value
        said = " ".join(map(str, error.args)).partition("\n")[0][:200] or "its syntax is wrong"
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else said
        hint = r"A variable is ${oc.env:NAME}, and \${ is a literal ${."
        reason = f"{problem}. {hint}"
    raise error_at(value, f"Cannot fill in {'.'.join(path)}: {reason}")


def _is_template(value: Any) -> bool:
    return isinstance(value, Text) and "${" in value


def _map(value: Any, function: Callable[[Any, str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: function(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [function(item, str(index)) for index, item in enumerate(value)]
    return value


class _Interpolator:
    """Evaluates each value once, and limits the total size of what the references expand to."""

    def __init__(self, root: Tree, now: datetime) -> None:
        self._root = root
        self._now = now
        self._filled: dict[_Path, Any] = {}
        self._characters = self._values = 0

    def fill(self, value: Any, path: _Path) -> Any:
        if not _is_template(value):
            return _map(value, lambda item, key: self.fill(item, (*path, key)))
        if path not in self._filled:
            self._filled[path] = ValueError("it refers to itself")
            try:
                self._filled[path] = self._evaluate(str(value), path)
            except Exception as error:  # cached too, since many `setup` lines may refer to this value
                self._filled[path] = error
        if isinstance(filled := self._filled[path], Exception):
            raise filled
        return filled

    def _evaluate(self, text: str, path: _Path, decode: bool = False) -> Any:
        return hydra_private.interpolate(
            text,
            look_up=lambda key: self._count(self._look_up(key, path)),
            call=lambda name, arguments: self._count(self._call(name, arguments, path)),
            decode=decode,
        )

    def _look_up(self, key: str, mentioned_at: _Path) -> Any:
        dots = len(key) - len(key.lstrip("."))
        path = (*(mentioned_at[:-dots] if dots else ()), *re.findall(r"[^].[]+", key))
        node: Any = self._root
        for depth, name in enumerate(path):
            node = self.fill(node, path[:depth]) if _is_template(node) else node
            try:
                node = node[int(name) if isinstance(node, list) else name]
            except (LookupError, TypeError, ValueError):
                node = MISSING
        if node == MISSING:
            raise _NotFound(f"there is no key {key}")
        return self.fill(node, path)

    def _select(self, path: _Path, key: str, default: Any = None) -> Any:
        try:
            return self._look_up(str(key), path)
        except _NotFound:
            return default

    def _call(self, name: str, arguments: tuple[Any, ...], path: _Path) -> Any:
        def decode(text: str | None) -> Any:
            return text and self._evaluate(text, path, decode=True)

        resolvers: dict[str, Callable[..., Any]] = {
            "now": self._now.strftime,
            "oc.env": oc.env,
            "oc.decode": decode,
            "oc.create": lambda value: value,
            "oc.select": lambda *given: self._select(path, *given),
            "oc.deprecated": lambda key, message="": self._look_up(str(key), path),
            "oc.dict.keys": lambda key: list(dict.keys(self._look_up(str(key), path))),
            "oc.dict.values": lambda key: list(dict.values(self._look_up(str(key), path))),
        }
        if name not in resolvers:
            raise ValueError(f"there is no resolver {name}")
        try:
            return resolvers[name](*arguments)
        except TypeError as error:
            raise ValueError(f"{name} does not take these arguments") from error

    def _count(self, value: Any, key: str = "") -> Any:
        self._values += 1
        self._characters += len(str(key)) + (len(value) if isinstance(value, str) else 0)
        if self._characters > MAX_CHARACTERS or self._values > MAX_VALUES:
            raise _TooLarge
        _map(value, self._count)
        return value
