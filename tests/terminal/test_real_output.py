"""What `launch` shows of real ranks under torchrun, in a pipe and on a terminal."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
from contextlib import suppress

from launcher.util.terminal import rows_below

# Neither rank may exit, and so have torchrun end the other, before both have printed their tracebacks.
FAILS_TWICE = """
import atexit, os, pathlib, time, torch
def wait_for_both():
    folder = pathlib.Path(os.environ["LAUNCHER_ATTEMPT"])
    while not all("Errno" in (folder / f"rank-{rank}.err").read_text() for rank in (0, 1)):
        time.sleep(0.05)
atexit.register(wait_for_both)
torch.distributed.init_process_group("gloo")
torch.distributed.destroy_process_group()
raise OSError(5, "Input/output error")
"""
# Each bar stays until the test has seen it, so it cannot have been drawn only at its end.
BARS = """
import os, sys, time
from rich.console import Console
console = Console()
import torch
from rich.progress import Progress
from tqdm import tqdm
def await_file(name):
    while "piped" not in sys.argv and not os.path.exists(name):
        time.sleep(0.05)
print("isatty:", sys.stdin.isatty(), sys.stdout.isatty(), sys.stderr.isatty())
with tqdm(total=2, initial=1, desc="tqdm-bar", disable=None):
    await_file("tqdm-bar")
with open("own.txt", "w") as file, tqdm(total=2, disable=None, file=file), Progress(console=console) as bar:
    bar.add_task("rich-bar", total=2, completed=1)
    await_file("rich-bar")
"""


def test_a_failure_shows_one_traceback_cold_and_warm_and_the_logs_keep_the_rest(launch):
    (launch.cwd / "train.py").write_text(FAILS_TWICE)
    del launch.env["OMP_NUM_THREADS"]
    result = launch.train("nproc=2", "limits.attempts=2", command=["train.py"], check=1)

    assert launch.classes() == ["io_error"] * 2
    assert result.text.count("Traceback") == result.err.count("2 ranks (0-1) raised the same OSError") == 2
    for number in ("1", "2"):
        logs = launch("logs", launch.run_dir, "--attempt", number, "--rank", "all", check=0).out
        assert logs.count("Traceback") == 3
        for noise in ("OMP_NUM_THREADS", "ChildFailedError", "failed (exitcode"):
            assert noise in logs and noise not in result.text


def test_bars_are_drawn_live_on_a_terminal_and_as_bare_in_a_pipe(launch):
    (launch.cwd / "train.py").write_text(BARS)
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 60, 0, 0))
    argv = launch._argv(launch.training(command=["python", "train.py"]))
    env = {name: value for name, value in launch.env.items() if name != "COLUMNS"} | {"TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(argv, cwd=launch.cwd, env=env, **streams)
    os.close(theirs)
    data = b""
    try:
        with suppress(OSError):  # how a pseudo-terminal says that it has ended
            while piece := os.read(ours, 4096):
                data += piece
                for name in re.findall(rb"\r(?:\x1b\[2K)?(\w+-bar)", data):
                    (launch.cwd / name.decode()).touch()
        assert process.wait() == 0
    finally:
        process.kill()
        os.close(ours)

    assert len(re.search(r"tqdm-bar.*?\]", data.decode())[0]) == 59
    assert b"isatty: False False False" in data and b"\x1b[?25l" not in data
    assert (launch.cwd / "own.txt").read_text() == ""
    piped = launch("run_dir=piped", "--", "python", "train.py", "piped", check=0)
    assert "tqdm-bar" not in piped.text and "\x1b" not in piped.text and piped.out.count("rich-bar") == 1


def test_the_rows_below_the_cursor_are_counted():
    assert rows_below(0, b"\router\n\rinner\x1b[A") == 1
    assert rows_below(1, b"\router") == 1
    assert rows_below(1, b"\n\n\rthird\x1b[A\x1b[A") == 2
    assert rows_below(0, b"\r\x1b[2K\x1b[1A\x1b[2Kfirst\nsecond") == rows_below(2, b"a\nb\nc\n") == 0
