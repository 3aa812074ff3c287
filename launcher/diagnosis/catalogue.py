"""Loads the signatures, which are patterns for the errors that libraries print, and matches text."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import re2

from launcher.diagnosis.classes import CLASSES, FailureClass
from launcher.diagnosis.marks import Mark
from launcher.diagnosis.tracebacks import Raised
from launcher.shared import paths
from launcher.util import yamlfile
from launcher.util.errors import UsageError, nearest

BUILT_IN = Path(__file__).with_name("signatures")

# RE2 runs in linear time, so no pattern can backtrack, whoever wrote it.
OPTIONS = re2.Options()
OPTIONS.encoding = re2.Options.Encoding.LATIN1  # match bytes, valid UTF-8 or not
OPTIONS.log_errors = False
OPTIONS.max_mem = 24 << 20

UNSPECIFIC: tuple[FailureClass, ...] = ("user_error", "unknown")
Role = Literal["cause", "verdict", "symptom", "echo", "exit", "noise"]
ROLES = get_args(Role)
EXTERNAL: Role = "verdict"  # how signature files spell "a scheduler or a person ended the job"
PATTERNS = ("match", "type", "within", "raised_in", "own_line")
LISTS = ("explains", "facts")
KEYS = ("name", "library", "class", "role", *PATTERNS, *LISTS, "advice")


class Signature(NamedTuple):
    """One known error message and the class of failure that it indicates. See docs/reference/classes.md."""

    name: str
    library: str = ""
    cls: FailureClass = "none"
    role: Role = "cause"
    match: str | None = None
    type: str | None = None
    within: str | None = None
    raised_in: str | None = None
    own_line: str | None = None
    explains: tuple[str, ...] = ()
    facts: tuple[str, ...] = ()
    advice: str = ""

    @property
    def needs_exception(self) -> bool:
        return bool(self.type or self.within or self.raised_in or self.own_line)

    @property
    def is_general(self) -> bool:
        """Whether it only sorts Python's exceptions into bugs and the rest, whatever their message."""
        return self.library == "Python" and self.role == "cause" and self.cls in UNSPECIFIC and not self.match

    def fits(self, raised: Raised) -> bool:
        last = raised.frames[-1] if raised.frames else None
        tests = [
            (self.type, raised.type),
            (self.match, raised.text),
            (self.within, raised.stack),
            (self.raised_in, str(last or "")),
            (self.own_line, last.source if last and last.is_users else ""),
        ]
        return all(compiled(pattern).search(encode(text)) for pattern, text in tests if pattern)


class Catalogue:
    """The signatures in order of precedence. One pass over a text tries them all, and every `Mark`."""

    def __init__(self, signatures: list[Signature]) -> None:
        self.signatures = signatures
        plain = [signature for signature in signatures if not signature.needs_exception]
        self.entries: list[Signature | Mark] = [*plain, *Mark]
        self._set = re2.Set.SearchSet(OPTIONS)
        for entry in self.entries:
            self._set.Add(entry.value if isinstance(entry, Mark) else entry.match)
        self._set.Compile()

    def indexes(self, data: bytes) -> list[int]:
        """The indexes in `entries` of the patterns that match `data`."""
        return self._set.Match(data) or []

    def search(self, text: str) -> list[Signature | Mark]:
        return [self.entries[index] for index in sorted(self.indexes(encode(text)))]

    def identify(self, raised: Raised) -> Signature:
        """The first signature that fits; the last built-in one fits every exception."""
        # An exit status in a message is about some other process, so it does not say what this exception is.
        found = [e for e in self.search(raised.text) if isinstance(e, Signature) and e.role != "exit"]
        return next(s for s in self.signatures if (s.fits(raised) if s.needs_exception else s in found))


def encode(text: str) -> bytes:
    return text.encode(errors="replace")


@cache
def compiled(pattern: str) -> Any:
    return re2.compile(pattern.encode(), OPTIONS)


def user_folders() -> list[Path]:
    return [folder / "signatures" for folder in paths.user_folders()]


def load(places: Iterable[str | Path] = ()) -> Catalogue:
    """The signatures in the given YAML files or folders of them, ahead of the built-in ones."""
    return _catalogue(tuple(own for place in places for file in _files(place) for own in _read(file)))


@cache
def _catalogue(own: tuple[Signature, ...]) -> Catalogue:
    # Checking the built-in files as we do a user's would take a third of the time of `launch diagnose`.
    entries = [entry for file in _files(BUILT_IN) for entry in yamlfile.read_trusted(file)]
    try:
        return Catalogue([*own, *map(_signature, entries)])
    except re2.error:
        raise UsageError("Your signatures are too large to compile. Shorten their counted repeats.") from None


def _files(place: str | Path) -> list[Path]:
    path = Path(place)
    return [path] if path.is_file() else sorted([*path.glob("*.yaml"), *path.glob("*.yml")])


def _signature(entry: dict[str, Any]) -> Signature:
    fields = {"cls" if key == "class" else key: value for key, value in entry.items()}
    return Signature(**fields)._replace(
        explains=tuple(entry.get("explains", ())), facts=tuple(entry.get("facts", ()))
    )


def _read(file: Path) -> list[Signature]:
    entries = yamlfile.read(file) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{file} is not a list of signatures. Each begins with `- name:`.")
    for number, entry in enumerate(entries, 1):
        if mistake := next(_mistakes(entry), None):
            raise UsageError(f"{file}, signature {entry.get('name', number)}: {mistake}")
    return [_signature(entry) for entry in entries]


def _mistakes(entry: dict[Any, Any]) -> Iterator[str]:
    for key, value in entry.items():
        if key not in KEYS:
            yield f"there is no key {key}.{nearest(str(key), KEYS)}"
        elif key in LISTS:
            if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
                yield f"{key} must be a list of names."
        elif not isinstance(value, str):
            yield f"{key} must be text. Put it in single quotes."
    for key, choices in (("class", tuple(CLASSES)), ("role", ROLES)):
        if key in entry and entry[key] not in choices:
            yield f"there is no {key} {entry[key]}.{nearest(entry[key], choices)}"
    if "name" not in entry:
        yield "it needs a name."
    if entry.get("class", "none") == "none" and entry.get("role") != "noise":
        yield "it needs a class, or `role: noise` if the text is harmless."
    patterns = [entry[key] for key in PATTERNS if entry.get(key)]
    if not patterns:
        yield f"it needs one of {', '.join(PATTERNS)}."
    for pattern in patterns:
        try:
            if compiled(pattern).search(b""):
                yield f"the pattern {pattern} matches every line."
        except re2.error as error:
            yield f"{pattern} is not an RE2 pattern ({error.args[0].decode(errors='replace')})."
