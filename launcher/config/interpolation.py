"""`${key}`, `${oc.env:NAME}` and `${now:FORMAT}` in the settings.

The grammar is OmegaConf's. The look-up is ours, as OmegaConf's works a key out again at each mention and
has no limit: ten lines that each mention the one before ten times would never end.
"""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
from omegaconf import MISSING, grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor
from omegaconf.resolvers import oc

from launcher.config.settings import Settings
from launcher.config.tree import Text, Tree, as_text, complaint, merge

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 100_000
_Path = tuple[str, ...]
_parse = lru_cache(maxsize=256)(grammar_parser.parse)  # a sweep reads the same texts for each element


class _TooLarge(Exception):
    pass


class _NotFound(LookupError):
    pass


def resolve(tree: Tree, now: datetime) -> Tree:
    """Only `Text` is filled in. What a saved plan holds was filled in once, and stays as it is."""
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
    raise complaint(value, f"Cannot fill in {'.'.join(path)}: {reason}")


def _is_template(value: Any) -> bool:
    return isinstance(value, Text) and "${" in value


def _map(value: Any, function: Callable[[Any, str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: function(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [function(item, str(index)) for index, item in enumerate(value)]
    return value


class _Interpolator:
    """Works out each value once, and counts what every mention of it copies."""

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
                self._filled[path] = self._evaluate(_parse(str(value)), path)
            except Exception as error:  # kept, as any number of `setup` lines may meet it again
                self._filled[path] = error
        if isinstance(filled := self._filled[path], Exception):
            raise filled
        return filled

    def _evaluate(self, parsed: Any, path: _Path) -> Any:
        visitor = GrammarVisitor(
            lambda key, memo: self._count(self._look_up(key, path)),
            lambda name, args, args_str: self._count(self._call(name, args, path)),
            memo=None,
        )
        return visitor.visit(parsed)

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
            return text and self._evaluate(_parse(text, "singleElement", "VALUE_MODE"), path)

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
