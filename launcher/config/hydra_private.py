"""Every use of Hydra's and OmegaConf's private API. tests/config and tests/hydra_plugin pin each one.

Defaults lists. The public way to expand one is `hydra.compose`, which does much more than we can accept:

- it imports every installed Hydra plugin and composes Hydra's own config, logging included, which slows
  each start and lets a broken plugin stop it;
- it needs the `GlobalHydra` singleton, which a program that calls `launcher.cli.main.main` may be using;
- it returns merged values, without the line numbers that our messages quote, and without their spelling
  (`1e-4` and `4:00:00` must reach a trainer or sbatch as they were written).

Interpolation. OmegaConf's public resolver evaluates a key again at each mention, with no limit, and takes
resolvers such as `now` only from a global registry. So we use its grammar and supply the look-ups.

The plugin's jobs. Hydra's own way to run a stored configuration, `--experimental-rerun`, drops the return
value and skips callbacks, `chdir` and `env_set`. So a job replaces the function that `@hydra.main` ends in.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from hydra._internal import utils
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigSource
from hydra.types import TaskFunction
from omegaconf import DictConfig, grammar_parser
from omegaconf.grammar_visitor import GrammarVisitor

_parse = lru_cache(maxsize=256)(grammar_parser.parse)  # a sweep parses the same texts for each element


class _Repository(ConfigRepository):
    """Takes its sources ready-made. Hydra's own constructor finds them through the plugin registry."""

    def __init__(self, sources: Sequence[ConfigSource]) -> None:
        self.sources = list(sources)


def expand_defaults(
    sources: Sequence[ConfigSource], primary: str, choices: list[Override]
) -> list[tuple[str, str]]:
    """The configs that `primary` and `choices` select, in merge order, each with the package it goes to."""
    found = create_defaults_list(
        _Repository(sources), primary, choices, prepend_hydra=False, skip_missing=False
    )
    return [(entry.config_path or "", entry.package or "") for entry in found.defaults]


def file_name(config_path: str) -> str:
    """The config's path with its extension. Hydra decides here whether `.yml` counts, and warns of it."""
    return ConfigSource._normalize_file_name(config_path)


def parse_header(text: str) -> dict[str, str | None]:
    """The directives at the top of a file, such as `# @package _global_`."""
    return ConfigSource._get_header_dict(text)


def interpolate(
    text: str,
    look_up: Callable[[str], Any],
    call: Callable[[str, tuple[Any, ...]], Any],
    decode: bool = False,
) -> Any:
    """Evaluate `text`, with `look_up(key)` for `${key}` and `call(name, arguments)` for `${name:…}`.

    With `decode`, the text is read as a number, list or mapping where it is one, as `oc.decode` reads it.
    """
    visitor = GrammarVisitor(
        lambda key, memo: look_up(key), lambda name, args, args_str: call(name, args), memo=None
    )
    return visitor.visit(_parse(text, "singleElement", "VALUE_MODE") if decode else _parse(text))


def apply_overrides(overrides: list[Override], config: DictConfig) -> None:
    """Change the values of a configuration that has been composed already."""
    ConfigLoaderImpl._apply_overrides_to_config(overrides, config)


def is_in_hydra_main() -> bool:
    """Whether the caller was reached through `@hydra.main`, and so from a command line."""
    return any(
        frame.f_code is utils._run_hydra.__code__ for frame, _ in traceback.walk_stack(sys._getframe())
    )


def replace_application_runner(run: Callable[[TaskFunction, list[str]], None]) -> None:
    """Make `@hydra.main` call `run` with its function and overrides, and report errors as usual."""

    def run_app(task_function: TaskFunction, overrides: list[str], **_: Any) -> None:
        utils.run_and_report(lambda: run(task_function, overrides))

    utils._run_app = run_app  # type: ignore[assignment]
