"""Merges the YAML config files in order of precedence: policy, site.yaml, executor, recipe, the rest."""

import dataclasses
import os
from pathlib import Path

from launcher.config.overrides import Override, expand
from launcher.config.search_path import SearchPath, bundled_folder, mapping_of
from launcher.config.settings import Settings
from launcher.config.tree import Tree, merge
from launcher.run.recipe import Recipe
from launcher.shared.paths import user_folders
from launcher.util.errors import UsageError, nearest
from launcher.util.yamlfile import Document, error_at

SITE = "site.yaml"
GROUPS = ("policy", "executor", "recipe")  # those of conf/launch.yaml; Hydra wants a `+` before any other
_CHOSEN_IN_FILES = (
    "policy",
    "executor",
)  # `policy: exact` in a file means what `policy=exact` does
_RECIPE_KEYS = {field.name for field in dataclasses.fields(Recipe)} - {"name"}
_LAUNCH_KEYS = {field.name for field in dataclasses.fields(Settings)}


class ConfigFiles:
    """The config files that can be found from here, and the settings that a choice of them yields."""

    def __init__(self, config_dirs: list[str] | None = None) -> None:
        for folder in config_dirs or ():
            if not os.path.isdir(folder):
                raise UsageError(f"--config-dir: there is no folder {folder}.")
        self.extra = [os.path.abspath(folder) for folder in config_dirs or ()]
        folders = [folder for folder in (*map(Path, self.extra), *user_folders()) if os.path.isdir(folder)]
        self._search_path = SearchPath(folders)
        self._composed: dict[tuple[str, ...], Tree] = {}
        site_files = [folder / SITE for folder in reversed(folders) if (folder / SITE).exists()]
        self.site = merge(*(mapping_of(Document(path)) for path in site_files))
        # The `signatures` folder holds diagnosis patterns, and `signatures=` is a key: it is no config group.
        groups = [group for group in self._search_path.groups() if group != "signatures"]
        self.groups = {group: self._search_path.options(group) for group in groups}

    def selects(self, override: Override) -> bool:
        """Whether the override chooses an option of a config group, rather than sets a key."""
        return override.key.partition("@")[0] in self.groups and not isinstance(override.value, dict)

    def compose(self, selections: list[Override]) -> Tree:
        """The settings from all files, given these choices of config groups. See `_precedence`."""
        identity = tuple(selection.word for selection in selections)
        if identity not in self._composed:
            chosen = {selection.key: selection for selection in selections}
            layers = self._layers(chosen)
            implied = {
                group: Override(f"{group}={layer[group]}", group, layer[group])
                for path, layer in layers
                for group in _CHOSEN_IN_FILES
                if isinstance(layer.get(group), str) and not path.startswith(group)
            }
            if implied.keys() - chosen.keys():
                layers = self._layers(implied | chosen)
            self._composed[identity] = merge(*(_without_choices(path, layer) for path, layer in layers))
        return self._composed[identity]

    def option(self, selection: Override) -> Tree:
        """The settings from one chosen option alone, without site.yaml or the other groups."""
        layers = self._layers({selection.key: selection})
        return merge(*(layer for path, layer in layers if path.startswith(selection.key)))

    def _layers(self, chosen: dict[str, Override]) -> list[tuple[str, Tree]]:
        # Every policy is merged over the bundled default, even a user's own policy/default.yaml.
        layers = [("policy", {"policy": bundled_folder().content("policy/default")})]
        for path, package in self._select(chosen):
            content = self._search_path.content(path)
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
                if not self._search_path.has(f"{group}/{name}"):
                    options = self.groups[group]
                    hint = nearest(str(name), options) or f" There are: {', '.join(options)}."
                    raise error_at(name, f"There is no {group} {str(name)!r}.{hint}")
            choices.append(choice.for_hydra("" if key in GROUPS else "+"))
        return self._search_path.select(choices)

    def recipe(self, name: str) -> Tree:
        (selection,) = expand([f"recipe={name}"], False, self.groups)
        return self.compose(selection)


def _precedence(path: str) -> int:
    """Higher wins: the default policy, site.yaml, the other groups, then a policy chosen by name."""
    return {"policy": 0, "policy/default": 0, SITE: 1}.get(path, 3 if path.startswith("policy/") else 2)


def _without_choices(path: str, layer: Tree) -> Tree:
    choices = [group for group in _CHOSEN_IN_FILES if not path.startswith(group)]
    return {key: value for key, value in layer.items() if not (key in choices and isinstance(value, str))}


def _recipe(path: str, content: Tree, site: Tree) -> Tree:
    """Nest a recipe's own keys under `recipe`. In its file they stand beside the launcher's keys."""
    layer = {key: value for key, value in content.items() if key not in _RECIPE_KEYS}
    for key in layer.keys() - _LAUNCH_KEYS:
        raise error_at(key, f"There is no key {key}.{nearest(key, _RECIPE_KEYS | _LAUNCH_KEYS)}")
    if isinstance(layer.get("vars"), dict) and isinstance(site.get("vars"), dict):
        # In a recipe, null marks a var that the user must set. site.yaml may have set it.
        layer["vars"] = {
            key: site["vars"].get(key) if value is None else value for key, value in layer["vars"].items()
        }
    own = {key: value for key, value in content.items() if key in _RECIPE_KEYS}
    return merge(layer, {"recipe": own | {"name": Path(path).name.removesuffix(".yaml")}})
