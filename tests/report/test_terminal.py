import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

PRELUDE = """
import fcntl, os, termios, time
from launcher.util import terminal
from launcher.util.terminal import Terminal, say
if os.isatty(2):
    fcntl.ioctl(2, termios.TIOCSCTTY, 0)
screen = Terminal()
"""
SCENE = """
screen.show("attempt 1 | step 5")
screen.output(0, "out", b"\\r 50%|\\xff")
say("trouble \\x1b[2J", "red")
while screen.live and not screen._drawn:
    time.sleep(0.01)
screen.close()
"""


def start(code, stream, **env):
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}
    command = [sys.executable, "-c", PRELUDE + code]
    return subprocess.Popen(command, stdout=stream, stderr=stream, env=env, start_new_session=True)


def shown(ends, **env):
    ours, theirs = ends
    process = start(SCENE, theirs, **env)
    os.close(theirs)
    data = b""
    with suppress(OSError):  # how a pseudo-terminal says that it has ended
        while piece := os.read(ours, 4096):
            data += piece
    os.close(ours)
    assert process.wait() == 0
    return data


def test_a_pipe_gets_the_trainers_bytes_and_plain_lines():
    assert shown(os.pipe()) == b"\r 50%|\xff\n[launch] trouble \\x1b[2J\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_live_line_that_is_gone_at_the_end(no_color):
    data = shown(pty.openpty(), NO_COLOR=no_color)
    assert b"\r 50%|\xff" in data
    assert b"\x1b[2K" in data.rpartition(b"attempt 1 | step 5")[2] and b"step 5" in data
    assert (b"\x1b[31m" in data) == (not no_color)


@pytest.mark.parametrize("reader", ["gone", "stalled"])
def test_a_reader_that_is_gone_or_stalled_holds_nothing_up(reader):
    ours, theirs = os.pipe()
    if reader == "gone":
        os.close(ours)
    code = """
terminal.PATIENCE = 0.1
for _ in range(20):
    screen.output(0, "out", bytes(1 << 20))
    say("still here")
screen.close()
say("and after")
"""
    assert start(code, theirs).wait(timeout=200) == 0
    os.close(theirs)
    if reader == "stalled":
        os.close(ours)
