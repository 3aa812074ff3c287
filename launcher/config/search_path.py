"""Finds and reads the config files in a list of folders, and presents them to Hydra."""

import builtins
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config import hydra_private
from launcher.config.tree import Tree
from launcher.shared.paths import bundled
from launcher.util import yamlfile
from launcher.util.errors import UsageError

PRIMARY = "launch"  # conf/launch.yaml, whose defaults list names the config groups
_HEADER_BYTES = 512  # Hydra looks no further for `# @package`


class _ConfigFile(NamedTuple):
    content: Tree  # without the defaults list
    defaults: Any
    header: dict[str, str | None]


def mapping_of(document: yamlfile.Document) -> Tree:
    content = document.as_text()
    if not isinstance(content, dict | None):
        raise UsageError(f"{document.origin}: expected lines of `key: value`.")
    return content or {}


class ConfigFolder(ConfigSource):
    """One folder as a Hydra config source, which reads each file once.

    Hydra sees only a file's header and defaults list. The content stays here, with its line numbers.
    """

    def __init__(self, path: Path) -> None:
        super().__init__("launcher", f"{self.scheme()}://{path}")
        self._files: dict[Path, _ConfigFile] = {}

    @staticmethod
    def scheme() -> str:
        return "file"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(self._real_path(config_path))

    def is_config(self, config_path: str) -> bool:
        return os.path.isfile(self._real_path(hydra_private.file_name(config_path)))

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        found = set()
        for name in set(os.listdir(self._real_path(config_path))) - {"__pycache__"}:
            path = os.path.join(config_path, name)
            if self.is_group(path) and results_filter != ObjectType.CONFIG:
                found.add(name)
            if self.is_config(path) and results_filter != ObjectType.GROUP:
                found.add(name.rsplit(".", 1)[0])
        return sorted(found)

    def load_config(self, config_path: str) -> ConfigResult:
        _, defaults, header = self._read(config_path)
        if config_path.startswith(("executor/", "recipe/")):  # these files set top-level keys
            header = header | {"package": "_global_"}
        return ConfigResult(self.provider, self.path, OmegaConf.create({"defaults": defaults}), header)

    def content(self, config_path: str) -> Tree:
        return self._read(config_path).content

    def _real_path(self, config_path: str) -> str:
        return os.path.realpath(os.path.join(self.path, config_path))

    def _read(self, config_path: str) -> _ConfigFile:
        path = Path(self.path, hydra_private.file_name(config_path))
        if path not in self._files:
            document = yamlfile.Document(path)
            content = mapping_of(document)
            defaults = document.as_values()["defaults"] if "defaults" in content else []
            content.pop("defaults", None)
            top = document.data[:_HEADER_BYTES].decode("utf-8-sig", errors="replace")
            self._files[path] = _ConfigFile(content, defaults, hydra_private.parse_header(top))
        return self._files[path]


@cache
def bundled_folder() -> ConfigFolder:
    return ConfigFolder(bundled("conf"))


class SearchPath:
    """The given folders and then the bundled `conf`. Of two files with one name, the earlier is used."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = [*map(ConfigFolder, folders), bundled_folder()]

    def groups(self) -> list[str]:
        return self._list("", ObjectType.GROUP)

    def options(self, group: str) -> list[str]:
        return self._list(group, ObjectType.CONFIG)

    def has(self, config_path: str) -> bool:
        return any(folder.is_config(config_path) for folder in self._folders)

    def content(self, config_path: str) -> Tree:
        return next(folder for folder in self._folders if folder.is_config(config_path)).content(config_path)

    def select(self, choices: list[Override]) -> list[tuple[str, str]]:
        """The path and the package of each config that the defaults lists select, in merge order."""
        try:
            return hydra_private.expand_defaults(self._folders, PRIMARY, choices)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise UsageError(str(error).strip().partition("\n")[0]) from error
        except RecursionError as error:
            raise UsageError("A defaults list includes itself.") from error

    def _list(self, group: str, kind: ObjectType) -> list[str]:
        folders = [folder for folder in self._folders if folder.is_group(group)]
        return sorted({name for folder in folders for name in folder.list(group, kind)})
