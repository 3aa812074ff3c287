"""Signatures: what libraries print, as data, and the matching of text against them."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import re2
import yaml

from launcher import layout, yamlfile
from launcher.diagnosis.marks import Mark
from launcher.diagnosis.model import CLASSES
from launcher.diagnosis.tracebacks import Raised
from launcher.errors import UsageError, nearest

BUILT_IN = Path(__file__).with_name("signatures")

# RE2 runs in linear time, so no pattern can backtrack, whoever wrote it.
OPTIONS = re2.Options()
OPTIONS.encoding = re2.Options.Encoding.LATIN1  # match bytes, valid UTF-8 or not
OPTIONS.log_errors = False
OPTIONS.max_mem = 24 << 20


class Signature(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    library: str = ""
    cls: str = msgspec.field(name="class", default="none")
    role: Literal["cause", "verdict", "symptom", "echo", "exit", "noise"] = "cause"
    match: str | None = None
    type: str | None = None
    within: str | None = None
    raised_in: str | None = None
    explains: tuple[str, ...] = ()
    advice: str = ""

    @property
    def needs_exception(self) -> bool:
        return bool(self.type or self.within or self.raised_in)

    def fits(self, raised: Raised) -> bool:
        tests = [
            (self.type, raised.type),
            (self.match, raised.text),
            (self.within, raised.stack),
            (self.raised_in, str(raised.frames[-1]) if raised.frames else ""),
        ]
        return all(compiled(pattern).search(encode(text)) for pattern, text in tests if pattern)


class Catalogue:
    """Signatures in order of precedence. One pass over a text tries all of them, and the marks."""

    def __init__(self, signatures: list[Signature]) -> None:
        self.signatures = signatures
        plain = [signature for signature in signatures if not signature.needs_exception]
        self.entries: list[Signature | Mark] = [*plain, *Mark]
        self._set = re2.Set.SearchSet(OPTIONS)
        for entry in self.entries:
            self._set.Add(entry.value if isinstance(entry, Mark) else entry.match)
        self._set.Compile()

    def indexes(self, data: bytes) -> list[int]:
        """The positions in `entries` of all that `data` holds."""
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
    return [folder / "signatures" for folder in layout.user_folders()]


def load(places: Iterable[str | Path] = ()) -> Catalogue:
    """The signatures in the given YAML files or folders of them, ahead of the built-in ones."""
    own = [
        _checked(signature, file) for place in places for file in _files(place) for signature in _read(file)
    ]
    return _catalogue(tuple(own))


@cache
def _catalogue(own: tuple[Signature, ...]) -> Catalogue:
    try:
        return Catalogue([*own, *_built_in()])
    except re2.error:
        raise UsageError("Your signatures are too large to compile. Shorten their counted repeats.") from None


def _built_in() -> list[Signature]:
    # The loader for users' files explains mistakes well, but would take a third of the command's time.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    entries = [entry for file in _files(BUILT_IN) for entry in yaml.load(file.read_bytes(), loader)]
    return msgspec.convert(entries, list[Signature])


def _files(place: str | Path) -> list[Path]:
    path = Path(place)
    return [path] if path.is_file() else sorted([*path.glob("*.yaml"), *path.glob("*.yml")])


def _read(file: Path) -> list[Signature]:
    try:
        return msgspec.convert(yamlfile.read(file) or [], list[Signature])
    except msgspec.ValidationError as error:
        raise UsageError(f"{file} is not a list of signatures: {error}") from None


def _checked(signature: Signature, file: Path) -> Signature:
    start = f"{file}: signature {signature.name}"
    if signature.cls not in CLASSES:
        raise UsageError(f"{start}: there is no class {signature.cls}.{nearest(signature.cls, CLASSES)}")
    if signature.cls == "none" and signature.role != "noise":
        raise UsageError(f"{start} needs a class, or `role: noise` if the text is harmless.")
    patterns = [p for p in (signature.match, signature.type, signature.within, signature.raised_in) if p]
    if not patterns:
        raise UsageError(f"{start} needs one of match, type, within and raised_in.")
    for pattern in patterns:
        try:
            matches_nothing = compiled(pattern).search(b"")
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise UsageError(f"{start}: not an RE2 pattern ({reason}).") from None
        if matches_nothing:
            raise UsageError(f"{start}: the pattern {pattern} matches every line.")
    return signature
