"""The errors that users see as one short message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """A wrong call, a bad file or a failed preflight. `launch` prints it and exits 2."""


class GiveUp(Exception):
    """The run cannot continue, whatever the policy says. It ends as failed, with this as the reason."""


def nearest(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence to append to a message about a misspelt word; empty when nothing is close."""
    close = get_close_matches(word, list(choices), n=1, cutoff=likeness)
    return f" Did you mean {close[0]}?" if close else ""
