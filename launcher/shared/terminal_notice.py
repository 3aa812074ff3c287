"""The file through which the supervisor tells a node's ranks that their logs are shown on a terminal."""

from __future__ import annotations

import struct
from typing import NamedTuple

NAME = "terminal"  # in the node's folder of heartbeats; absent where there is no terminal
LAYOUT = struct.Struct("<??HH")


class TerminalNotice(NamedTuple):
    """Which of the two kinds of log reach the terminal, and its size now."""

    out: bool
    err: bool
    columns: int
    lines: int
