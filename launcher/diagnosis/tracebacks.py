"""Parses Python tracebacks, chained ones included, from the lines that one process printed."""

import re
from dataclasses import dataclass, field

from launcher.diagnosis.lines import Printed, cut

SOURCE_WIDTH = 300
FRAMES = [
    re.compile(r'File "(?P<path>[^"]{1,300})", line (?P<line>\d{1,7}),?(?: in ?(?P<name>[\w<>.]{0,99}))?'),
    re.compile(r"^│ (?P<path>\S{1,300}):(?P<line>\d{1,7}) in (?P<name>[\w<>]{0,99})"),  # rich
    re.compile(r"^File (?P<path>\S{1,300}):(?P<line>\d{1,7})(?:, in (?P<name>[\w<>.]{0,99}))?"),  # IPython
]
_ERROR = r"(?:[A-Za-z_][\w.]{0,120})?(?:Error|Exception|Interrupt|SystemExit|StopIteration|ExceptionGroup)"
ERROR = re.compile(rf"(?P<type>{_ERROR}(?:\(\w{{1,60}}\))?)(?::(?P<message>.*)|$)")
# Straight after frames we accept more as an exception: any class name, or an error behind an unknown prefix.
ANY_CLASS = re.compile(
    r"(?P<type>(?:\w{1,40}\.){1,9}(?:[A-Z]\w{1,60}|error|timeout)|(?:[A-Z][a-z]{1,20}){2,8})"
    r"(?::(?P<message> .*)|$)"
)
# A line of source may end in a class's name too, so without a message it has to follow a prefix's last mark.
PREFIXED_ERROR = re.compile(
    rf"(?:(?<=[\]|:])|(?<=[\]|:>-] )|(?<=ERROR )|(?<=\s)(?<!raise )(?<!except )(?={_ERROR}: ))"
    rf"(?P<type>{_ERROR})(?::(?P<message> .*)|$)"
)
# Python writes a type and its message apart, so ranks that fail together print "KeyErrorKeyError: : 1".
GLUED_TYPES = re.compile(r"^\w{1,130}Error(?=[A-Z]\w{1,60}Error$)")
LIBRARY = re.compile(
    r"(?:site|dist)-packages/|/lib/python\d|/Lib/\w{1,40}\.py|/bin/[\w-]{1,60}$|^<|/launcher/(?:probe|warm)/"
)
STARTER = re.compile(
    r"runpy|/bin/[\w-]{1,60}$|/__main__\.py|multiprocessing/spawn\.py|elastic/multiprocessing/errors"
    r"|/launcher/warm/"
)
LINK = re.compile(r"During handling of the above exception|The above exception was the direct cause")
IGNORED = re.compile(r"Exception ignored |Error in atexit\.|Error in sys\.excepthook")
WRAPPER = re.compile(r"Caught \w{1,80} in (?:DataLoader worker|replica|pin memory)")
# Exceptions that only carry another, which they print in their message or on the lines below it.
CARRIER = re.compile(
    r"[\w.]{0,120}(?:BackendCompilerFailed|InductorError|LoweringException|SubprocException"
    r"|InternalTorchDynamoError|CheckpointException|RayTaskError|ExceptionGroup"
    r"|(?:ActorDied|RayActor)Error(?=.{0,99} raised in))"
)
# Hydra prints the error of an object that it builds as a repr, below this line and with no traceback.
INSTANTIATING = "Error in call to target '"
REPR = re.compile(rf"(?P<type>{_ERROR})\((?P<message>.*)\)$")
CARRIED = re.compile(rf"(?:^|(?<=raised: )|(?<=raised ))(?P<type>{_ERROR})(?:: (?P<message>.*)|$)")
PATIENCE = 25  # other lines that may come between two lines of one traceback


@dataclass
class Frame:
    path: str
    line: int
    name: str
    printed: Printed
    source: str = ""

    def __str__(self) -> str:
        return f"{self.path} in {self.name}: {self.source}"

    @property
    def is_users(self) -> bool:
        return not LIBRARY.search(self.path)

    @property
    def is_outermost(self) -> bool:
        # A web page swallows "<module>" as a tag, which leaves no name.
        is_program = self.is_users or self.path in ("<string>", "<stdin>")
        return bool(STARTER.search(self.path)) or (self.name in ("<module>", "") and is_program)

    @property
    def place(self) -> str:
        return f"{self.path.rpartition('/')[2]}:{self.line}: {self.source or 'in ' + self.name}"


@dataclass
class Raised:
    """One exception, with the frames of its traceback."""

    type: str
    message: str
    printed: Printed
    frames: list[Frame]
    wrapper: str = ""  # the message of the exception that carried this one out of a worker or a replica

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @property
    def stack(self) -> str:
        return "\n".join([self.wrapper, *map(str, self.frames)])


@dataclass
class Chain:
    """Exceptions that were printed together, the earliest first."""

    members: list[Raised] = field(default_factory=list)
    ignored: bool = False  # Python printed "Exception ignored" or the like, and carried on

    @property
    def is_uncaught(self) -> bool:
        """A traceback starts at the frame that caught it, so an uncaught one starts at the program's top."""
        return any(raised.frames and raised.frames[0].is_outermost for raised in self.members)


def parse_frame(line: Printed) -> Frame | None:
    for pattern in FRAMES:
        if found := pattern.search(line.text):
            source = cut(line.text[found.end() :].strip(" │"), SOURCE_WIDTH)
            return Frame(
                found["path"].replace("\\", "/"), int(found["line"]), found["name"] or "", line, source
            )
    return None


class Reader:
    """Parses one process's lines in order. `chain` is the latest chain of exceptions, and may still grow."""

    def __init__(self) -> None:
        self.chain = Chain()
        self.since_error = PATIENCE
        self._frames: list[Frame] = []
        self._since_frame = PATIENCE
        self._headed = self._linked = self._ignored = self._carrying = self._instantiating = False
        self._wrapper: Raised | None = None

    @property
    def is_idle(self) -> bool:
        return min(self._since_frame, self.since_error) >= PATIENCE and not self._instantiating

    def take(self, line: Printed) -> bool:
        """Read the next line, and return whether it is part of a traceback."""
        text = line.text
        self.since_error += 1
        if "Traceback (most recent call last)" in text:
            self._begin(original="Original Traceback" in text)
        elif LINK.search(text):
            self._linked = True
        elif IGNORED.search(text):
            self._ignored = True
        elif frame := parse_frame(line):
            self._frames.append(frame)
            self._since_frame = 0
        elif text[0] in "│╭╰❱":
            if "❱" in text and self._frames:
                self._frames[-1].source = text.strip("│❱ 0123456789")
        elif error := self._error(text):
            kind, message = GLUED_TYPES.sub("", error["type"]), (error["message"] or "").lstrip(": ")
            self._finish(Raised(kind, message.strip(), line, self._frames))
        else:
            return self._other(text)
        return True

    def _error(self, text: str) -> re.Match[str] | None:
        if found := ERROR.match(text):
            return found
        if self._instantiating and (found := REPR.match(text)):
            return found
        if self._frames and self._since_frame <= 3:
            return ANY_CLASS.match(text) or PREFIXED_ERROR.search(text[:2000])
        return None

    def _begin(self, original: bool) -> None:
        if original and self.chain.members and WRAPPER.search(self.chain.members[-1].message):
            self._wrapper, self._linked = self.chain.members[-1], True
        # A second header before the first one's error is another rank's, and the frames so far still count.
        if not self._headed:
            self._frames = []
        self._headed, self._since_frame = True, 0

    def _finish(self, raised: Raised) -> None:
        while CARRIER.match(raised.text) and (carried := CARRIED.search(raised.message)):
            raised.type, raised.message = carried["type"], carried["message"] or ""
        if self._carrying and not self._linked:
            self._wrapper, self._linked = self.chain.members[-1], True
        if not self._linked:
            self.chain, self._wrapper = Chain(ignored=self._ignored), None
        if self._wrapper:
            raised.frames, raised.wrapper = self._wrapper.frames + raised.frames, self._wrapper.message
            self.chain.members = [member for member in self.chain.members if member is not self._wrapper]
        self.chain.members.append(raised)
        self._frames, self._since_frame, self.since_error = [], PATIENCE, 0
        self._headed = self._linked = self._ignored = False
        self._carrying = bool(CARRIER.match(raised.text))

    def _other(self, text: str) -> bool:
        self._since_frame += 1
        self._instantiating = text.startswith(INSTANTIATING)
        if self._since_frame == 1 and self._frames and not self._frames[-1].source:
            self._frames[-1].source = cut(text, SOURCE_WIDTH)
            return True
        if self._since_frame == PATIENCE:
            self._frames, self._headed, self._ignored = [], False, False
        self._carrying = self._carrying and not self.is_idle
        if self.since_error == 1 and (raised := self.chain.members[-1]).printed.text.endswith(":"):
            raised.message = f"{raised.message} {text}".strip()
        return False
