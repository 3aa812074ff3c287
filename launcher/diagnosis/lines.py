"""Splits a log into the lines that each process printed, without colour codes or rank prefixes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# To rule out slow backtracking, every repeat in this package's `re` patterns is bounded or cannot overlap
# its neighbour.
ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\([AB0])")
FIRST_WORD = re.compile(r"""^[^\s"',]{0,100}""")
PREFIX = re.compile(
    r"""\s{0,200}(?:
      \[rank(?P<rank>\d{1,6})\]:
    | (?:\S{1,60}\ )?\[default(?P<local>\d{1,6})\]:                  # torchrun --tee
    | (?P<task>\d{1,5}):(?=\s|$)                                     # srun --label
    | \[\d{1,6},(?P<mpi>\d{1,6})\]<std(?:out|err)>:                  # mpirun --tag-output
    | (?P<source>\(\w{1,60}\ pid=\d{1,9}[^)]{0,40}\)                 # Ray
      | [A-Za-z][\w.-]{0,60}[-_]\d{1,4}\ {1,30}\|)                   # docker compose
    | \[?(?:\d{4}[-/]\d\d[-/]\d\d[T\ ]|[A-Z][a-z]{2}\ [\ \d]\d\ )?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?
      (?:Z|[+-]\d\d:?\d\d)?\]?(?:\ std(?:out|err)\ [FP])?(?=\s|$)    # timestamps
    | \|(?=\ |$)                                                     # inside an exception group
    | >(?=\ |$)                                                      # quoted in a mail or an issue
    )""",
    re.VERBOSE,
)
# Where a new line must have begun. A pasted log may have lost its breaks, and ranks' output interleaves.
GLUED = re.compile(r'Traceback \(most recent|File "[^"]{1,300}", line \d|\[rank\d{1,6}\]:|slurmstepd')
BREAK = re.compile(
    r"""(?=Original\ Traceback\ \(|(?<!Original\ )(?<!traceback\ :\ )Traceback\ \(most\ recent
    |File\ "[^"]{1,300}",\ line\ \d
    |\[rank\d{1,6}\]:|slurmstepd|During\ handling\ of\ the|The\ above\ exception\ was|Call\ stack:
    |Exception\ ignored\ |--\ Process\ \d|terminate\ called|Root\ Cause\ \(|srun:\ |(?:WARNING|ERROR):torch
    |(?<=\s)(?:(?:rank|host|exitcode)\ {1,9}:\ |[WE]\d{4}\ \d\d:|\[\d{4}-\d\d-\d\d\ |\[[EW]\d{0,4}\ )
    |(?<=\s)(?:[Ss]tep|[Ee]poch|[Ii]ter)\W{1,3}\d
    |(?<=\s)(?<!raise\ )(?<!except\ )(?<!Caught\ )
      (?:[\w.]{0,80}(?:Error|Exception):|(?:AssertionError|KeyboardInterrupt|StopIteration)(?:\s|$)))""",
    re.VERBOSE,
)


class Printed(NamedTuple):
    """One line of a log, and the process that printed it."""

    text: str
    number: int
    stream: str  # equal for the lines of one process, as far as prefixes tell
    rank: int | None
    is_global: bool = False  # `rank` is from torch's own prefix, and so is not a node's or a group's


def split(text: str, first_line: int = 1) -> Iterator[Printed]:
    """Lines are numbered as `grep -n` does, so the redraws of a progress bar share a number."""
    for number, line in enumerate(ESCAPE.sub("", text).split("\n"), first_line):
        for drawn in line.split("\r"):
            printed = _unprefixed(Printed(drawn, number, "", None))
            if GLUED.search(printed.text, 1):
                for piece in BREAK.split(printed.text):
                    printed = _unprefixed(printed._replace(text=piece))
                    if printed.text:
                        yield printed
            elif printed.text:
                yield printed


def _unprefixed(line: Printed) -> Printed:
    text, number, stream, rank, is_global = line
    at = 0
    while prefix := PREFIX.match(text, at):
        at = prefix.end()
        if prefix.lastgroup == "source":
            stream = prefix["source"]
        elif prefix.lastgroup:
            # The innermost prefix comes last, and it is the one that knows the global rank.
            stream, rank = prefix[prefix.lastgroup], int(prefix[prefix.lastgroup])
            is_global = prefix.lastgroup == "rank"
    return Printed(text[at:].strip(), number, stream, rank, is_global)


def cut(text: str, width: int, start: int = 0) -> str:
    """Shorten `text` to `width`, dropping any cut word: part of a token would escape being masked."""
    shown = text[start : start + width]
    if start:
        shown = "…" + FIRST_WORD.sub("", shown)
    if start + width < len(text):
        shown = FIRST_WORD.sub("", shown[::-1])[::-1] + "…"
    return shown
