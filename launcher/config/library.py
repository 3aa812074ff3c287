"""The YAML files: where they are found, and which of them Hydra's defaults lists select."""

import dataclasses
import os
from functools import cache
from pathlib import Path

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.overrides import Override, expand
from launcher.config.settings import Settings
from launcher.config.tree import Text, Tree, complaint, merge
from launcher.run.plan import Recipe
from launcher.shared.paths import bundled, user_folders
from launcher.util import yamlfile
from launcher.util.errors import UsageError, nearest

PRIMARY, SITE = "launch", "site.yaml"
GROUPS = ("policy", "executor", "recipe")
_RECIPE_KEYS = {field.name for field in dataclasses.fields(Recipe)} - {"name"}
_LAUNCH_KEYS = {field.name for field in dataclasses.fields(Settings)}


def read(path: Path) -> Tree:
    root = yamlfile.parse(path)
    content = root and _tree(root, path)
    if not isinstance(content, dict | None):
        raise UsageError(f"{path}, line {root and root.start_mark.line + 1}: expected lines of `key: value`.")
    return content or {}


def _tree(node: yaml.Node, path: Path) -> object:
    if isinstance(node, yaml.SequenceNode):
        return [_tree(child, path) for child in node.value]
    origin = f"{path}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else Text.at(origin, node.value)
    mapping: Tree = {}
    for key_node, value_node in node.value:
        key, value = _tree(key_node, path), _tree(value_node, path)
        if not isinstance(key, str):
            raise UsageError(
                f'{origin}: a key must be text. A placeholder needs quotes, as in "{{run_dir}}".'
            )
        if key in mapping:
            raise complaint(key, f"{key} is set twice.")
        mapping[key] = value
    inherited = mapping.pop("<<") if isinstance(mapping.get("<<"), dict) else {}
    return inherited | mapping


_read_bundled = cache(read)


class _Folder(FileConfigSource):
    """Shows Hydra a file's header and defaults list. The content stays here, with its line numbers."""

    def __init__(self, path: Path, contents: dict[str, Tree]) -> None:
        super().__init__("launcher", str(path))
        self.contents = contents
        self.read = _read_bundled if path == bundled("conf") else read

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        content = self.contents[config_path] = dict(self.read(path))
        defaults = yamlfile.read(path)["defaults"] if "defaults" in content else []
        content.pop("defaults", None)
        header = self._get_header_dict(path.read_bytes()[:512].decode("utf-8-sig", errors="replace"))
        if config_path.startswith(("executor/", "recipe/")):
            header["package"] = "_global_"
        return ConfigResult(self.provider, self.path, OmegaConf.create({"defaults": defaults}), header)


class Library(ConfigRepository):
    """Hydra's repository over plain folders, so that no plugin is imported and no logging is composed."""

    def __init__(self, config_dirs: list[str] | None = None) -> None:
        for folder in config_dirs or ():
            if not os.path.isdir(folder):
                raise UsageError(f"--config-dir: there is no folder {folder}.")
        self.extra = [os.path.abspath(folder) for folder in config_dirs or ()]
        folders = [folder for folder in (*map(Path, self.extra), *user_folders()) if os.path.isdir(folder)]
        self._contents: dict[str, Tree] = {}
        self._composed: dict[tuple[str, ...], Tree] = {}
        self.sources = [_Folder(folder, self._contents) for folder in (*folders, bundled("conf"))]
        self.site = merge(*(read(folder / SITE) for folder in reversed(folders) if (folder / SITE).exists()))
        groups = self.get_group_options("", ObjectType.GROUP)
        # A user's `signatures` folder is the diagnosis's, and that word is a key.
        self.groups = {group: self.get_group_options(group) for group in groups if group != "signatures"}

    def selects(self, override: Override) -> bool:
        """Whether it chooses a file of a config group, rather than sets a key."""
        return override.key.partition("@")[0] in self.groups and not isinstance(override.value, dict)

    def compose(self, selections: list[Override]) -> Tree:
        """What the files say, weakest first: default policy, site, executor, recipe, other groups."""
        identity = tuple(selection.word for selection in selections)
        if identity not in self._composed:
            chosen = {selection.key: selection for selection in selections}
            layers = self._layers(chosen)
            # `policy: exact` in a site file or a recipe chooses a file, as it does on the command line.
            implied = {
                group: Override(f"{group}={layer[group]}", group, layer[group])
                for path, layer in layers
                for group in ("policy", "executor")
                if isinstance(layer.get(group), str) and not path.startswith(group)
            }
            if implied.keys() - chosen.keys():
                layers = self._layers(implied | chosen)
            self._composed[identity] = merge(*(_without_choices(path, layer) for path, layer in layers))
        return self._composed[identity]

    def option(self, selection: Override) -> Tree:
        """What one choice says, without the site's defaults or the other groups."""
        layers = self._layers({selection.key: selection})
        return merge(*(layer for path, layer in layers if path.startswith(selection.key)))

    def _layers(self, chosen: dict[str, Override]) -> list[tuple[str, Tree]]:
        # A policy states only how it differs from the bundled default, even when it takes that one's name.
        layers = [("policy", {"policy": _read_bundled(bundled("conf") / "policy" / "default.yaml")})]
        for path, package in self._select(chosen):
            content = self._contents[path]
            if path.startswith("recipe/"):
                content = _recipe(path, content, self.site)
            for name in reversed(package.split(".") if package else ()):
                content = {name: content}
            layers.append((path, content))
        return sorted([*layers, (SITE, self.site)], key=lambda layer: _precedence(layer[0]))

    def _select(self, chosen: dict[str, Override]) -> list[tuple[str, str]]:
        choices = []
        for key, choice in chosen.items():
            group = key.partition("@")[0]
            if choice.deletes or choice.value is None:
                continue
            for name in choice.value if isinstance(choice.value, list) else [choice.value]:
                if not self.config_exists(f"{group}/{name}"):
                    options = self.groups[group]
                    hint = nearest(str(name), options) or f" There are: {', '.join(options)}."
                    raise complaint(name, f"There is no {group} {str(name)!r}.{hint}")
            choices.append(choice.for_hydra("" if key in GROUPS else "+"))
        try:
            found = create_defaults_list(self, PRIMARY, choices, prepend_hydra=False, skip_missing=False)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise UsageError(str(error).strip().partition("\n")[0]) from error
        except RecursionError as error:
            raise UsageError("A defaults list includes itself.") from error
        return [(entry.config_path or "", entry.package or "") for entry in found.defaults]

    def recipe(self, name: str) -> Tree:
        (selection,) = expand([f"recipe={name}"], False, self.groups)
        return self.compose(selection)


def _precedence(path: str) -> int:
    """A policy that was chosen by name is the last word on its keys, above the site's and the recipe's."""
    return {"policy": 0, "policy/default": 0, SITE: 1}.get(path, 3 if path.startswith("policy/") else 2)


def _without_choices(path: str, layer: Tree) -> Tree:
    choices = [group for group in ("policy", "executor") if not path.startswith(group)]
    return {key: value for key, value in layer.items() if not (key in choices and isinstance(value, str))}


def _recipe(path: str, content: Tree, site: Tree) -> Tree:
    """A recipe file is flat: its own keys stand beside any of the launcher's."""
    layer = {key: value for key, value in content.items() if key not in _RECIPE_KEYS}
    for key in layer.keys() - _LAUNCH_KEYS:
        raise complaint(key, f"There is no key {key}.{nearest(key, _RECIPE_KEYS | _LAUNCH_KEYS)}")
    if isinstance(layer.get("vars"), dict) and isinstance(site.get("vars"), dict):
        # null marks what the user must give, and a site file may have given it.
        layer["vars"] = {
            key: site["vars"].get(key) if value is None else value for key, value in layer["vars"].items()
        }
    own = {key: value for key, value in content.items() if key in _RECIPE_KEYS}
    return merge(layer, {"recipe": own | {"name": Path(path).name.removesuffix(".yaml")}})
