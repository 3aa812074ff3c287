"""The failures that an attempt's processes printed, and what to show and say of them in the end."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from launcher.diagnosis.result import Tier
from launcher.supervisor.echo.blocks import RANK_PREFIX

_ADDRESS = re.compile(r"\b0x[0-9a-f]{6,}")
_RECORDED = "traceback : Traceback"  # in torchrun's table, from a script that uses torch's `@record`


@dataclass
class Printout:
    """A rank's traceback, or torchrun's report of a failure. It may cross the network."""

    rank: int | None  # None: torchrun
    text: str
    type: str = ""  # of the exception, without its module
    is_echo: bool = False  # it only says that a peer has gone
    is_shown: bool = False

    def parts(self) -> tuple[str, str]:
        """The traceback without the line that gives the error, and that line. Alike in every rank."""
        lines = _ADDRESS.sub("0x…", RANK_PREFIX.sub("", self.text)).split("\n")
        names_error = re.compile(rf"(?:[\w.<>]+\.)?{re.escape(self.type)}(?::|$)").match
        at = max((index for index, line in enumerate(lines) if names_error(line)), default=None)
        error = self.type if at is None else lines.pop(at)
        # Ctrl-C finds each rank at another line, and that means nothing.
        return "\n".join([self.type, *([] if self.type == "KeyboardInterrupt" else lines)]), error


def closing(printouts: list[Printout], diagnosed: Tier | None) -> Iterator[Printout | str]:
    """What is yet to be shown, and the sentences that stand for the rest.

    `diagnosed` says how good a cause the launcher is about to name, if it is about to name one.
    """
    errors = [each for each in printouts if each.rank is not None and not each.is_echo]
    echoes = [each for each in printouts if each.is_echo]
    is_explained = bool(errors) or (diagnosed is not None and diagnosed < Tier.ECHO)
    alike: dict[str, list[Printout]] = {}
    for each in errors if is_explained else echoes:
        alike.setdefault(each.parts()[0], []).append(each)
    shown = [next((each for each in group if each.is_shown), group[0]) for group in alike.values()]
    yield from (each for each in shown if not each.is_shown)
    for each in printouts:
        if each.rank is None and not errors and (diagnosed is None or _RECORDED in each.text):
            yield each
    sentences = (line for pair in zip(shown, alike.values(), strict=True) for line in _repeats(*pair))
    yield from dict.fromkeys(sentences)
    if echoes and is_explained:
        yield f"{_ranks(echoes).capitalize()} lost the connection to a peer, which the logs show."


def _repeats(shown: Printout, alike: list[Printout]) -> Iterator[str]:
    by_error: dict[str, list[Printout]] = {}
    for each in alike:
        by_error.setdefault(each.parts()[1], []).append(each)
    same = by_error.pop(shown.parts()[1])
    if (count := len({each.rank for each in same})) > 1:
        yield f"{count:,} ranks ({_numbers(same)}) raised the same {shown.type}, which is shown once."
    for error, group in by_error.items():
        yield f"{_ranks(group).capitalize()}, at the same place as rank {shown.rank}: {error}"


def _ranks(printouts: list[Printout]) -> str:
    return f"rank{'s' * (len({each.rank for each in printouts}) > 1)} {_numbers(printouts)}"


def _numbers(printouts: Iterable[Printout]) -> str:
    """As in `0-2, 5`."""
    ranks = sorted({each.rank or 0 for each in printouts})
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
