"""The launcher's YAML reader: it checks a file, and reports each mistake with its line number."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from launcher.util.errors import UsageError

MAX_BYTES = 1_000_000
MAX_NODES = 100_000  # aliases count each time that they are used
MAX_DEPTH = 40
_BOOL, _FLOAT, _INT = (f"tag:yaml.org,2002:{name}" for name in ("bool", "float", "int"))


class Text(str):
    """A key or a scalar as it was written, with the file and line that it came from."""

    origin = ""

    @classmethod
    def at(cls, origin: str, value: object) -> "Text":
        text = cls(str(value).lower() if isinstance(value, bool) else value)
        text.origin = origin
        return text


def error_at(culprit: object, message: str) -> UsageError:
    """An error whose message starts with the file and line of `culprit`, if that is a `Text` from a file."""
    origin = getattr(culprit, "origin", "")
    return UsageError(f"{origin}: {message}" if origin else message)


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: `1e-4` is a number, while `no`, `07:00`, `007` and dates are text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(_BOOL, re.compile(r"(?:[Tt]rue|TRUE|[Ff]alse|FALSE)$"), "tTfF")
_Loader.add_implicit_resolver(_INT, re.compile(r"-?(?:0|[1-9][0-9]{0,30})$"), "-0123456789")
_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"-?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"), "-.0123456789"
)


class Document:
    """A YAML file that has been read, parsed and checked. Its content is None if the file is empty."""

    def __init__(self, path: Path | str) -> None:
        self.path = path
        self.data = b""
        with self._explaining_errors():
            with open(path, "rb") as file:
                self.data = file.read(MAX_BYTES + 1)
            if len(self.data) > MAX_BYTES:
                raise UsageError(f"{path} is larger than {MAX_BYTES // 10**6} MB.")
            self._root = yaml.compose(self.data, _Loader)
            _check_size(self._root, path)
            self._resolve_keys(self._root, set())

    @property
    def origin(self) -> str:
        """The file and the line on which its content starts."""
        return self._origin(self._root) if self._root else str(self.path)

    def as_text(self) -> Any:
        """The content as lists and dicts in which every key, and every scalar but null, is a `Text`."""
        return self._root and self._text(self._root)

    def as_values(self) -> Any:
        """The content as lists and dicts of ordinary strings, numbers and booleans."""
        try:
            return self._root and _Loader("").construct_document(self._root)
        except yaml.MarkedYAMLError as error:
            raise UsageError(_explain(self.path, error)) from error
        except (ValueError, KeyError) as error:  # an explicit tag, such as !!int, on something else
            raise UsageError(f"{self.path}: cannot read the value {error}.") from error

    def _origin(self, node: yaml.Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}"

    def _text(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [self._text(child) for child in node.value]
        if isinstance(node, yaml.MappingNode):
            return {self._text(key): self._text(value) for key, value in node.value}
        return None if node.tag.endswith(":null") else Text.at(self._origin(node), node.value)

    def _resolve_keys(self, node: yaml.Node | None, done: set[yaml.Node]) -> None:
        """Refuse keys that are repeated or are not text, and expand merge keys (`<<: *anchor`) in place."""
        if not isinstance(node, yaml.CollectionNode) or node in done:  # an alias leads to a node again
            return
        done.add(node)
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key_node, value_node in node.value:
                self._resolve_keys(value_node, done)
                if not isinstance(key := self._text(key_node), str):
                    hint = 'A placeholder needs quotes, as in "{run_dir}".'
                    raise UsageError(f"{self._origin(node)}: a key must be text. {hint}")
                if key in seen:
                    raise error_at(key, f"{key} is set twice.")
                seen.add(key)
            _Loader("").flatten_mapping(node)
        else:
            for child in node.value:
                self._resolve_keys(child, done)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from error
        except yaml.MarkedYAMLError as error:
            hint = " The file has no-break spaces, as text from a web page has."
            raise UsageError(_explain(self.path, error) + hint * ("\xa0".encode() in self.data)) from error
        except yaml.reader.ReaderError as error:
            line = self.data.count(b"\n", 0, error.position) + 1
            raise UsageError(f"{self.path}, line {line}: this is not UTF-8 text.") from error
        except RecursionError as error:
            raise UsageError(f"{self.path} is nested too deeply.") from error


def read(path: Path | str) -> Any:
    """The file's content as plain lists, dicts and scalars."""
    return Document(path).as_values()


def read_trusted(path: Path) -> Any:
    """Like `read`, but with libyaml's much faster parser and no checks. Only for files that we ship."""
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def dump(content: Any) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _check_size(root: yaml.Node | None, path: Path | str) -> None:
    """Refuse a file whose aliases expand to a huge or endless structure."""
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


def _explain(path: Path | str, error: yaml.MarkedYAMLError) -> str:
    mark, problem = error.problem_mark or error.context_mark, error.problem or ""
    if "'\\t'" in problem:
        problem = "YAML allows no tab here; use spaces"
    elif error.context and error.context_mark and mark and error.context_mark.line != mark.line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return f"{path}, line {mark.line + 1 if mark else 1}: {problem}."
