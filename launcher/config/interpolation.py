"""`${key}`, `${oc.env:NAME}` and `${now:FORMAT}` in the settings, through OmegaConf."""

import json
from datetime import datetime
from typing import Any

import msgspec
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_parser import parse

from launcher.config.settings import Settings
from launcher.config.tree import Tree, as_text, complaint, merge


def resolve(tree: Tree, now: datetime) -> Tree:
    if "${" not in json.dumps(tree):
        return tree
    OmegaConf.register_new_resolver("now", now.strftime, replace=True)
    known = merge(msgspec.to_builtins(Settings()), tree)
    known["policy"] = {}  # large, and nothing to refer to
    context = OmegaConf.create(_readable(known))
    return {key: _resolve(value, context, key) for key, value in tree.items()}


def _readable(value: Any) -> Any:
    """Plain data, less the text that OmegaConf would refuse for the whole tree."""
    if isinstance(value, dict):
        return {str(key): _readable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_readable(item) for item in value]
    try:
        if isinstance(value, str) and "${" in value:
            parse(str(value))
    except OmegaConfBaseException:
        return None
    return str(value) if isinstance(value, str) else value


def _resolve(value: Any, context: DictConfig, path: str) -> Any:
    if isinstance(value, dict):
        return {key: _resolve(item, context, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve(item, context, path) for item in value]
    if value is None or "${" not in value:
        return value
    try:
        context["_value"] = str(value)
        found = context["_value"]
        plain = OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
    except (OmegaConfBaseException, RecursionError) as error:
        if path == "setup":  # a shell line: its ${HOME} is the shell's to expand
            return value
        reason = str(error).partition("\n")[0].rpartition("interpolation: ")[2]
        hint = r"A variable is ${oc.env:NAME}, and \${ is a literal ${."
        raise complaint(value, f"Cannot fill in {path}: {reason}. {hint}") from error
    return as_text(plain, getattr(value, "origin", ""))
