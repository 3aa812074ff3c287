"""Merges settings while they are still nested text, and converts them to typed dataclasses.

A scalar stays `Text` until the schema asks for another type. So `1e-4` and `4:00:00` reach a trainer or
sbatch as they were written, and an error can name the file and line.
"""

import dataclasses
import math
import shlex
import types
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from launcher.util import units
from launcher.util.errors import UsageError, nearest
from launcher.util.yamlfile import Text, error_at

Tree = dict[str, Any]

_COMMANDS = {
    "command",
    "prefix",
    "hook",
    "node_check",
    "resume_args",
    "args",
    "srun",
}  # one string is split into words
_SECONDS = {"timeout", "startup", "warn", "patience", "grace", "backoff", "max_backoff", "space_wait"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_hints = cache(get_type_hints)


def as_text(value: Any, origin: str = "") -> Any:
    if isinstance(value, dict):
        return {Text.at(origin, key): as_text(item, origin) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item, origin) for item in value]
    return None if value is None else Text.at(origin, value)


def merge(*layers: Tree) -> Tree:
    """Later layers win. Mappings are merged and lists are replaced, as in Hydra."""
    merged: Tree = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.pop(key, None)  # so that the later key, with its origin, is the one kept
            if isinstance(value, dict):
                value = merge(below if isinstance(below, dict) else {}, value)
            merged[key] = value
    return merged


def typed(value: Any, kind: Any, path: str = "", key: str = "") -> Any:
    """Convert `value` to the type `kind`, or raise an error that names the key and where it was set."""
    options = get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)
    if value is None and types.NoneType in options:
        return None
    if kind is Any:
        return {"true": True, "false": False}.get(value, str(value)) if isinstance(value, str) else value
    if get_origin(kind) is list:
        items = _items(value, path, key)
        return [typed(item, get_args(kind)[0], f"{path}[{index}]", key) for index, item in enumerate(items)]
    if get_origin(kind) is dict or dataclasses.is_dataclass(kind):
        return _mapping({} if value is None else value, kind, path, key)
    for option in options if isinstance(value, str) else ():
        try:
            return _scalar(value, option, key)
        except ValueError:
            continue
    words = [word for option in options for word in get_args(option)]
    wanted = " or ".join([_NOUNS[option] for option in options if option in _NOUNS] + words)
    if isinstance(value, str):
        hint = " It cannot be negative." if value.startswith("-") else nearest(value, words)
        raise error_at(value, f"{path} takes {wanted}, not {value[:80]!r}.{hint}")
    if isinstance(value, dict):
        hint = ' A placeholder needs quotes, as in "{run_dir}".'
        raise error_at(next(iter(value), key), f"{path} takes {wanted}, not a mapping.{hint}")
    raise error_at(key, f"{path} takes {wanted}, {'but is empty' if value is None else 'not a list'}.")


def _items(value: Any, path: str, key: str) -> list[Any]:
    if isinstance(value, str) and key in _COMMANDS:
        try:
            return as_text(shlex.split(value), getattr(value, "origin", ""))
        except ValueError as error:
            raise error_at(value, f"Cannot split {path} into words: {error}.") from error
    return [] if value is None else value if isinstance(value, list) else [value]


def _mapping(value: Any, kind: Any, path: str, key: str) -> Any:
    if not isinstance(value, dict):
        example = "NAME" if get_origin(kind) else next(iter(_hints(kind)))
        raise error_at(key, f"{path} takes keys, such as {path}.{example}, and no value of its own.")
    stem = f"{path}." if path else ""
    if get_origin(kind):
        return {str(name): typed(item, get_args(kind)[1], stem + name, name) for name, item in value.items()}
    fields = _hints(kind)
    for name, item in value.items():
        if name not in fields:
            raise error_at(name, _unknown(stem, name, item, kind))
    return kind(**{name: typed(item, fields[name], stem + name, name) for name, item in value.items()})


def _scalar(text: str, kind: Any, key: str) -> Any:
    if "\0" in text:
        raise ValueError(text)
    if kind is str or (get_origin(kind) is Literal and text in get_args(kind)):
        return str(text)
    if kind is bool and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if kind in (int, float):
        try:
            number = units.parse_duration(text) if key in _SECONDS and text[-1:].isalpha() else float(text)
        except UsageError as error:
            raise ValueError(text) from error
        if 0 <= number < math.inf and kind(number) == number:
            return kind(number)
    raise ValueError(text)


def _unknown(stem: str, name: str, value: Any, kind: Any) -> str:
    """The message for an unknown key, with a guess at the intended one."""
    while isinstance(value, dict) and len(value) == 1:
        ((inner, value),) = value.items()
        name = f"{name}.{inner}"
    known = list(_keys(kind))
    head = name.partition(".")[0]
    meant = [key for key in known if key.endswith(f".{name}")]
    # At the top, the key may well be the trainer's, and `model` is no misspelling of `nodes`.
    likeness = 0.6 if stem else 0.75
    hint = nearest(name, known, likeness) or nearest(head, _hints(kind), likeness)
    hint = hint.replace("mean ", f"mean {stem}")
    if meant and not hint:
        hint = f" Did you mean {stem}{meant[0]}?"
    if not hint and stem:
        hint = f" The keys there are: {', '.join(_hints(kind))}."
    if not stem and (not hint or meant):
        hint += f" The trainer's keys go after `--`, as in `launch -m -- python train.py {name}=A,B`."
        hint += "" if "." in name else f" For an option, +vars.{name}=A,B fills {{{name}}}."
    return f"There is no key {stem}{name}.{hint}"


def _keys(kind: Any) -> Iterator[str]:
    for name, field in _hints(kind).items():
        yield name
        if dataclasses.is_dataclass(field):
            yield from (f"{name}.{key}" for key in _keys(field))
