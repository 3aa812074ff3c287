"""The private API that we use agrees with Hydra's and OmegaConf's public one, and is used in one file."""

import ast
import json
import subprocess
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from launcher.config import hydra_private
from launcher.config.search_path import SearchPath
from launcher.config.tree import merge
from launcher.shared.paths import PACKAGE

FILES = {
    "launch": "defaults: [{model: small}, {optional data: absent}, {extra: null}, _self_]\nlast: launch",
    "model/base": "width: one\ndepth: one",
    "model/small": "defaults: [base, _self_]\nwidth: two",
    "model/self_first": "defaults: [_self_, base]\nwidth: two",
    "model/nested": "defaults: [{head: linear}, /extra/a@borrowed, _self_]",
    "model/head/linear": "bias: some",
    "extra/a": "name: a",
    "extra/b": "# @package somewhere.else\nname: b",
    "experiment/long": "# @package _global_\ndefaults: [{override /model: base}, _self_]\nlast: long",
}
CHOICES = [
    [],
    ["model=self_first"],
    ["model=nested"],
    ["model=base.yaml"],
    ["extra=[a,b]"],
    ["+extra@twin=a"],
    ["+experiment=long"],
]
# In a process of its own, since `initialize_config_dir` imports plugins and sets global state.
PUBLIC = """
import json, sys, hydra, omegaconf
with hydra.initialize_config_dir(sys.argv[1], version_base=None):
    configs = [hydra.compose("launch", choices) for choices in json.loads(sys.argv[2])]
print(json.dumps([omegaconf.OmegaConf.to_container(config) for config in configs]))
"""


def composed(folder, choices):
    search_path, tree = SearchPath([folder]), {}
    for path, package in search_path.select(OverridesParser.create().parse_overrides(choices)):
        content = search_path.content(path)
        for name in reversed(package.split(".") if package else ()):
            content = {name: content}
        tree = merge(tree, content)
    return tree


def test_defaults_lists_headers_and_file_names_mean_what_they_do_to_hydra(shell):
    for name, content in FILES.items():
        shell.write(f"files/{name}.yaml", content)
    folder = shell.cwd / "files"
    public = subprocess.check_output([sys.executable, "-c", PUBLIC, folder, json.dumps(CHOICES)])
    assert [composed(folder, choices) for choices in CHOICES] == json.loads(public)


def test_composing_imports_no_plugin_and_leaves_hydra_uninitialised(shell):
    shell.write("hydra_plugins/broken.py", "raise SystemExit('a plugin was imported')")
    code = (
        "from launcher.config.compose import compose; compose(['policy=exact', '--', 'train.py']); "
        "from hydra.core.global_hydra import GlobalHydra; print(GlobalHydra.instance().is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


VALUES = {"a": "one", "name": "a"}


@pytest.mark.parametrize("text", ["${a}", "x-${a}-${name}", "${${name}}", r"\${a}", "${oc.create:[1, ${a}]}"])
def test_interpolation_agrees_with_omegaconf(text):
    ours = hydra_private.interpolate(text, VALUES.get, lambda name, arguments: arguments[0])
    assert ours == OmegaConf.create({**VALUES, "text": text}).text


@pytest.mark.parametrize("text", ["1e-4", "true", "null", "[1, ${a}]", "{k: 'v'}"])
def test_decoding_agrees_with_omegaconf(text, monkeypatch):
    monkeypatch.setenv("TEXT", text)
    ours = hydra_private.interpolate(text, VALUES.get, None, decode=True)
    assert ours == OmegaConf.create({**VALUES, "text": "${oc.decode:${oc.env:TEXT}}"}).text


def importers(*prefixes):
    """The files of the package that import a module or a name that starts with one of these."""
    found = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if any(f"{stem}{alias.name}.".startswith(prefixes) for alias in node.names):
                    found.add(path.relative_to(PACKAGE).as_posix())
    return found


def test_one_file_imports_private_modules():
    assert importers("hydra._", "omegaconf._", "omegaconf.grammar") == {"config/hydra_private.py"}


def test_only_config_and_the_plugin_import_hydra_and_one_file_yaml():
    packages = {path.partition("/")[0] for path in importers("hydra.", "omegaconf.")}
    assert packages == {"config", "hydra_plugin"}
    assert importers("yaml.") == {"util/yamlfile.py"}
