"""Reads the YAML files that people write, as they really save them."""

import re
from pathlib import Path
from typing import Any

import yaml

from launcher.util.errors import UsageError

MAX_BYTES = 1_000_000
MAX_NODES = 100_000  # aliases count each time that they are used
MAX_DEPTH = 40
_BOOL, _FLOAT, _INT = (f"tag:yaml.org,2002:{name}" for name in ("bool", "float", "int"))


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `1e-4` is a number, while `no`, `07:00`, `007` and dates are text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(_BOOL, re.compile(r"(?:[Tt]rue|TRUE|[Ff]alse|FALSE)$"), "tTfF")
_Loader.add_implicit_resolver(_INT, re.compile(r"-?(?:0|[1-9][0-9]{0,30})$"), "-0123456789")
_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"-?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"), "-.0123456789"
)


def read(path: Path | str) -> Any:
    """The file's content as plain lists, dicts and scalars."""
    node = parse(path)
    return node and construct(node, path)


def parse(path: Path | str) -> yaml.Node | None:
    """The file's content with each value's line and spelling; None for an empty file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES // 10**6} MB.")
        node = yaml.compose(data, _Loader)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        spaces = " The file has no-break spaces, as text from a web page has." * ("\xa0".encode() in data)
        raise UsageError(f"{_explain(path, error)}{spaces}") from error
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text.") from error
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply.") from error
    _measure(node, path)
    return node


def construct(node: yaml.Node, path: Path | str) -> Any:
    try:
        return _Loader("").construct_document(node)
    except yaml.MarkedYAMLError as error:
        raise _explain(path, error) from error
    except (ValueError, KeyError) as error:  # an explicit tag, such as !!int, on something else
        raise UsageError(f"{path}: cannot read the value {error}.") from error


def _measure(root: yaml.Node | None, path: Path | str) -> None:
    """Aliases can make a small file endless."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > MAX_NODES or depth > MAX_DEPTH:
            raise UsageError(f"{path} is nested too deeply, or holds more than {MAX_NODES} values.")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]


def _explain(path: Path | str, error: yaml.MarkedYAMLError) -> UsageError:
    mark, problem = error.problem_mark or error.context_mark, error.problem or ""
    if "'\\t'" in problem:
        problem = "YAML allows no tab here; use spaces"
    elif "unhashable key" in problem:
        problem = 'a value that starts with a brace needs quotes, as in "{run_dir}"'
    elif error.context and error.context_mark and mark and error.context_mark.line != mark.line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return UsageError(f"{path}, line {mark.line + 1 if mark else 1}: {problem}.")
