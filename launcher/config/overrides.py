"""Parses KEY=VALUE overrides in Hydra's grammar, expands sweeps, and applies them to a settings tree."""

import itertools
import math
import random
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser import types as grammar
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from launcher.config.tree import Tree, as_text, merge
from launcher.config.verbs import VERBS
from launcher.util.errors import UsageError, nearest
from launcher.util.yamlfile import MAX_DEPTH, Text

MAX_ELEMENTS = 10_000
MAX_LENGTH = 10_000  # characters; Hydra's parser is slow on longer words
_PARSER = OverridesParser.create()
_LIST_ITEM = re.compile(r"""('[^']*'|"[^"]*")|(?:\$\{[^}]*\}|[^][,\s])(?:\$\{[^}]*\}|[^][,])*""")
_CAST = r"(?:int|float|str|bool)\(\s*(?:value=)?"
_GRAMMAR = re.compile(
    rf"""['"]|\{{[\w-]+:|(?:{_CAST})*(?:choice|range|interval|glob|sort|shuffle|tag)\(|{_CAST}[^(),]*,"""
)
_LITERAL = re.compile(r"(?<![\w.])(?:[-+]?[\d._]+(?:e[-+]?\d+)?|true|false)(?![\w.])", re.IGNORECASE)


@dataclass
class Override:
    """One KEY=VALUE for one run. A sweep over a key yields one for each value."""

    word: str  # as it would be typed for one run
    key: str
    value: Any
    swept: bool = False

    @property
    def deletes(self) -> bool:
        return self.word.startswith("~")

    @property
    def spelling(self) -> str:
        return str(self.value) if isinstance(self.value, str) else self.word.partition("=")[2]

    def for_hydra(self, sign: str) -> grammar.Override:
        return _PARSER.parse_override(sign + self.word.lstrip("+~"))


def expand(words: list[str], multirun: bool, groups: dict[str, list[str]]) -> list[list[Override]]:
    """The overrides of each run. `groups` lists each config group's options, for `glob(…)`."""
    axes, count = [], 1
    for word in words:
        axes.append(choices(word, multirun, groups))
        count *= len(axes[-1])
        if count > MAX_ELEMENTS:
            name = word.partition("=")[0]
            raise UsageError(f"A sweep has at most {MAX_ELEMENTS} elements. With {name} it has more.")
    return [list(element) for element in itertools.product(*axes)]


def choices(word: str, multirun: bool, groups: dict[str, list[str]]) -> list[Override]:
    parsed = _parse(word, multirun)
    name, key = word.partition("=")[0], parsed.get_key_element().lstrip("+~")
    if key.count(".") >= MAX_DEPTH:
        raise UsageError(f"The key {key[:40]}… is nested too deeply.")
    spellings = {_literal(text): text for text in _LITERAL.findall(word.partition("=")[2])}
    if not parsed.is_sweep_override():
        return [Override(word, key, _plain(parsed.value(), spellings))]
    if not multirun:
        raise UsageError(
            f"{name} has several values. Add -m for a sweep, write {name}=[a,b] for a list, "
            f"or quote the text: \"{name}='a,b'\"."
        )
    if parsed.is_interval_sweep():
        raise UsageError(f"{word}: an interval has no elements. List them, or use range(start, stop, step).")
    if isinstance(sweep := parsed.value(), grammar.Glob):
        values: list[Any] = sweep.filter(groups.get(key, []))
    elif isinstance(sweep, grammar.RangeSweep):
        values = _range(name, sweep)
    else:
        values = list(parsed.sweep_iterator())
    if any(isinstance(value, grammar.Sweep | grammar.Glob) for value in values):
        raise UsageError(f"{name} has a sweep inside a sweep. List its values, or use one range(…).")
    if not values:
        raise UsageError(f"{word} has no values.")
    found = []
    for value in values:
        plain = _plain(value, spellings)
        # To a Hydra application, '1' is text and 1 is a number.
        is_quoted = isinstance(value, grammar.QuotedString) and value.with_quotes() in word
        found.append(
            Override(f"{name}={_quote(plain) if is_quoted else spell(plain)}", key, plain, swept=True)
        )
    return found


def is_sweep(word: str) -> bool:
    """Whether Hydra itself would take the word for a sweep."""
    with suppress(HydraException, RecursionError, ValueError):
        return len(word) <= MAX_LENGTH and _PARSER.parse_overrides([word])[0].is_sweep_override()
    return False


def _range(name: str, sweep: grammar.RangeSweep) -> list[int | float]:
    """The range's values, cut off at one more than a sweep may have.

    Hydra's own iterator would first list the whole of a shuffled range, however long.
    """
    if not all(abs(number or 0) < math.inf for number in (sweep.start, sweep.stop, sweep.step)):
        raise UsageError(f"{name}: a range takes finite numbers.")
    if sweep.step == 0:
        raise UsageError(f"{name}: the step of a range cannot be 0.")
    values: list[int | float] = list(itertools.islice(sweep.range(), MAX_ELEMENTS + 1))
    if sweep.shuffle:
        random.shuffle(values)
    return values


def _parse(word: str, multirun: bool) -> grammar.Override:
    """Parse with Hydra. If that fails, as for a URL or `[--resume,{checkpoint}]`, quote and try again."""
    name, equals, value = word.partition("=")
    if not equals and not word.startswith("~"):
        raise UsageError(f"{word!r} is not KEY=VALUE.{nearest(word, VERBS) or ' A command goes after `--`.'}")
    if len(word) > MAX_LENGTH:
        raise UsageError(f"The value of {name[:40]} is longer than {MAX_LENGTH} characters.")
    readings = [word]
    is_grammar = _GRAMMAR.match(value)
    if value.startswith("[") or (multirun and "," in value and not is_grammar):
        readings.append(f"{name}={_LIST_ITEM.sub(lambda item: item[1] or _quote(item[0].strip()), value)}")
    elif not is_grammar:
        readings.append(f"{name}={_quote(value)}")
    for reading in readings:
        with suppress(HydraException, RecursionError, ValueError):
            return _PARSER.parse_overrides([reading])[0]
    # Hydra's own message would repeat the value, which may be a token.
    raise UsageError(f"Cannot read the override of {name[:60]}. Check its brackets, quotes and arguments.")


def _literal(text: str) -> str:
    """How a number or boolean prints once Hydra has parsed it. We use this to find its original spelling."""
    for kind in (int, float):
        with suppress(ValueError):
            return str(kind(text))
    return text.capitalize()


def _plain(value: Any, spellings: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {Text(key): _plain(item, spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, spellings) for item in value]
    if isinstance(value, grammar.QuotedString):
        return Text(value.text)
    return as_text(spellings.get(str(value), value) if isinstance(value, int | float) else value)


def _quote(text: str) -> str:
    return grammar.QuotedString(text, grammar.Quote.single).with_quotes()


def spell(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spell, value)) + "]"
    if value is None:
        return "null"
    return str(value) if re.fullmatch(r"[\w./:+-]+", value, re.ASCII) and value != "null" else _quote(value)


def apply(tree: Tree, overrides: list[Override]) -> Tree:
    """A copy of `tree` with the overrides applied.

    Unlike in Hydra, a new key needs no `+`, because `Settings` rejects unknown keys later. A new var does
    need it, because any name is valid there and a typo would go unnoticed.
    """
    tree = merge(tree)
    for override in overrides:
        *parents, leaf = override.key.split(".", 1 if override.key.startswith("vars.") else -1)
        node: Any = tree
        for parent in parents:
            node = node.get(parent) if isinstance(node, dict) else None
        exists = isinstance(node, dict) and leaf in node
        if override.deletes:
            if not exists:
                raise UsageError(f"Cannot delete {override.key}: nothing sets it.")
            del node[leaf]
            continue
        if parents == ["vars"] and not exists and not override.word.startswith("+"):
            hint = nearest(override.key, [f"vars.{name}" for name in node or ()])
            raise UsageError(f"There is no {override.key}.{hint} To add it, write +{override.key}=….")
        # A value under `vars` or `env` is text, even if it looks like a list.
        as_typed = parents in (["vars"], ["env"]) and override.value is not None
        layer: Any = Text(override.spelling) if as_typed else override.value
        for name in (leaf, *reversed(parents)):
            layer = {Text(name): layer}
        tree = merge(tree, layer)
    return tree
