"""Notes the options of the script's parser that may be about resuming, and adds the one that is guessed.

The option goes straight to the parser that has it, and `sys.argv` stays as it is. So it gets past a shell
script, a subcommand and a positional that takes all the rest. What argparse has parsed is also shown to
`batch_options`.

A script may parse before it imports torch, so any process with a parser loads this file: keep it cheap.
"""

from __future__ import annotations

import os
import sys

from ..imports import after_import

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

_STEMS = ("resum", "ckpt", "checkpoint", "continue", "restore", "load", "init_from", "init-from")
# The only words that are reported of a help text or of an option's choices. Any other could be a secret.
_CHOICES = ("latest", "last", "auto", "resume")
_HINTS = {
    "resume": ("resum", "continu"),
    "load": ("load", "restor"),
    "save": ("save", "saving", "store ", "write", "output"),
    "latest": ("'latest'", '"latest"', "`latest`"),
}
_MOST = 50

found: dict[str, dict[str, Any]] = {}  # by name; each has the fields of the supervisor's `Option`
_installed = False


def install() -> None:
    global _installed
    if not _installed:
        _installed = True
        # Both `parse_args` and its intermixed form go through this method, in argparse's heirs too.
        _patch("argparse", "ArgumentParser", "_parse_known_args", _argparse)
        _patch("click.core", "Command", "parse_args", _click)
        _patch("typer._click.core", "Command", "parse_args", _click)
        _patch("hydra._internal.hydra", "Hydra", "run", _hydra)
        _patch("launcher.hydra_plugin.job", "Job", "run", _hydra)


def program() -> str:
    return os.path.basename(sys.argv[0]) if sys.argv else ""


class _Quietly:
    """Swallows our own errors: the script must parse whatever we do, and there may be no probe to warn."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        return isinstance(error, Exception)


def _patch(module: str, cls: str, method: str, advice: Callable[..., Any]) -> None:
    def patch(loaded: Any) -> None:
        from functools import wraps  # `patching` would import inspect

        with _Quietly():
            original = getattr(getattr(loaded, cls), method)

            @wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return advice(original, *args, **kwargs)

            setattr(getattr(loaded, cls), method, wrapper)

    after_import(module, patch)


def _is_candidate(name: str) -> bool:
    return any(stem in name.lower() for stem in _STEMS)


def _is_command_line(words: list[str]) -> bool:
    """Whether a parser is given the command line or a part of it, and not a list of the script's own."""
    return set(words) <= set(sys.argv)


def _orders(via: str) -> dict[str, Any]:
    """The guess, if it is meant for this kind of parser in this process."""
    from ...shared import resume_orders
    from ...shared.variables import ATTEMPT_VARIABLE

    folder = os.environ.get(ATTEMPT_VARIABLE, "")
    orders = resume_orders.read(folder)
    if (orders.get("via"), orders.get("program")) != (via, program()):
        return {}
    from .guess_check import is_spent

    rank = os.environ.get("RANK", "")
    return {} if is_spent(folder, int(rank) if rank.isdecimal() else 0) else orders


def _with_guess(words: list[str], names: list[str], orders: dict[str, Any]) -> list[str]:
    """`words` with the guess in place of the user's own value, or else first, where nothing swallows it."""
    guess = orders["name"] if orders["value"] is None else f"{orders['name']}={orders['value']}"
    for at in reversed(range(len(words))):
        if words[at].partition("=")[0] in names:
            has_value = "=" not in words[at] and orders["value"] is not None
            return [*words[:at], guess, *words[at + 1 + has_value :]]
    return [guess, *words]


def _note(
    via: str, name: str, takes: str, value: Any, is_passed: bool, about: Any = "", choices: Any = None
) -> None:
    """Describe an option. Of its value, only tell whether there is one."""
    if takes == "value" and choices:
        takes = "choice"
    elif takes == "value" and isinstance(value, (bool, int, float)):
        takes = "truth" if isinstance(value, bool) else "other"
    text = value.lower() if isinstance(value, str) else None
    if value is True or text in (*_CHOICES, "true"):
        state = "on"
    elif takes in ("nothing", "truth"):
        state = "off" if is_passed else "unset"
    elif not value or text in ("none", "null", "false", "???") or takes == "choice":
        state = "unset"
    else:
        state = "passed" if is_passed else "default"
    about = str(about or "").lower().replace("restore ", "restor")
    hints = [hint for hint, stems in _HINTS.items() if any(stem in about for stem in stems)]
    if "latest" not in hints and _is_in_code("latest"):
        hints.append("latest")
    if len(found) < _MOST or "resum" in name.lower():
        words = [word for word in _CHOICES if takes == "choice" and word in list(choices)]
        found[name] = {
            "via": via,
            "program": program(),
            "name": name,
            "takes": takes,
            "state": state,
            "hints": hints,
            "choices": words,
        }


def _is_in_code(word: str) -> bool:
    """Whether the script's functions that are parsing spell out this word, as in `resume == "latest"`."""
    frame: Any = sys._getframe()
    while frame and (frame.f_globals is globals() or word not in frame.f_code.co_consts):
        frame = frame.f_back
    return frame is not None


def _parse(
    via: str,
    words: list[str],
    options: list[tuple[list[str], Any]],
    parse: Callable[[list[str]], Any],
    describe: Callable[[Any, Any], tuple[str, Any, Any, Any]],
) -> Any:
    """Parse `words` with any guess among them, and note the `options`, each of which comes with its names.

    `describe` gets an option and the result. It returns what that takes, its value, help text and choices.
    """
    given, orders = list(words), {}
    with _Quietly():
        orders = _orders(via)
        for names, _ in options:
            if orders.get("name") in names:
                words = _with_guess(given, names, orders)
    result = parse(words)
    for names, option in options:
        with _Quietly():
            takes, value, about, choices = describe(option, result)
            is_passed = any(word.partition("=")[0] in names for word in given)
            if orders.get("name") in names:  # the value is ours
                value, is_passed = False if isinstance(value, bool) else None, False
            _note(via, next(filter(_is_candidate, names)), takes, value, is_passed, about, choices)
    return result


def _argparse(original: Any, parser: Any, words: list[str], *args: Any, **kwargs: Any) -> Any:
    def describe(action: Any, result: Any) -> tuple[str, Any, Any, Any]:
        if action.nargs == 0:
            takes = "nothing"
        elif action.nargs not in (None, "?", 1) or action.type in (int, float):
            takes = "other"
        else:
            takes = "truth" if "bool" in getattr(action.type, "__name__", "") else "value"
        value = getattr(result[0], action.dest, None)
        if action.const is False:  # `store_false`: the switch is on when its value is off
            value = not value
        return takes, value, action.help, action.choices

    options = []
    with _Quietly():
        every = [(action.option_strings, action) for action in parser._actions]
        options = [each for each in every if any(map(_is_candidate, each[0])) and _is_command_line(words)]

    def parse(new: list[str]) -> Any:
        return original(parser, new, *args, **kwargs)

    result = _parse("argparse", words, options, parse, describe) if options else parse(words)
    with _Quietly():
        if _is_command_line(words) and any(map(_may_accumulate, vars(result[0]))):
            from .. import batch_options

            batch_options.adjust(result[0], "parser")
    return result


def _may_accumulate(name: str) -> bool:
    return "acc" in name.lower() or name == "update_freq"


def _click(original: Any, command: Any, ctx: Any, args: list[str]) -> Any:
    def describe(option: Any, _: Any) -> tuple[str, Any, Any, Any]:
        kind = getattr(option, "type", None)  # Typer's own copy of click has none
        kinds = {"boolean": "truth", "integer": "other", "float": "other"}
        takes = kinds.get(getattr(kind, "name", ""), "value")
        takes = "nothing" if option.is_flag else "other" if option.nargs != 1 or option.multiple else takes
        value = ctx.params.get(option.name)
        is_plain = isinstance(value, (str, bool, os.PathLike))  # not click's marker of a missing value
        return takes, value if is_plain else None, option.help, getattr(kind, "choices", None)

    options = []
    with _Quietly():
        every = [([*each.opts, *each.secondary_opts], each) for each in command.params]
        options = [each for each in every if any(map(_is_candidate, each[0])) and _is_command_line(args)]
    if not options:
        return original(command, ctx, args)
    return _parse("click", args, options, lambda new: original(command, ctx, new), describe)


def _hydra(original: Any, hydra: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a single run. One checkpoint would be wrong for the jobs of a multirun."""
    orders: dict[str, Any] = {}
    with _Quietly():
        task, given, orders = kwargs["task_function"], list(kwargs["overrides"]), _orders("hydra")
        passed = {word.partition("=")[0].lstrip("+") for word in given}

        def noting(config: Any) -> Any:
            with _Quietly():
                plain = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
                for name, value in _leaves(plain):
                    is_ours = name == orders.get("name")
                    value = (False if isinstance(value, bool) else None) if is_ours else value
                    _note("hydra", name, "value", value, name in passed and not is_ours)
            return task(config)

        kwargs["task_function"] = sys.modules["functools"].wraps(task)(noting)
        if orders:
            quoted = "'{}'".format(orders["value"].replace("'", "\\'"))
            value = quoted if orders["is_path"] else orders["value"]
            kwargs["overrides"] = [*given, f"{orders['name']}={value}"]
    return original(hydra, *args, **kwargs)


def _leaves(config: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif _is_candidate(str(key)) and not isinstance(value, list):
            yield f"{prefix}{key}", value
