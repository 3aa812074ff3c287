"""What the restart and overhead benchmarks share: scratch folders, timed commands and tables."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
JOB = str(HERE / "job.py")
LAUNCH = [sys.executable, "-m", "launcher"]
PATIENCE = 300  # seconds
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def parser_for(about, rows, repeats):
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", choices=list(rows), default=list(rows), help="what to measure")
    parser.add_argument("--repeats", type=int, default=repeats, help="turns that each contender gets")
    return parser


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        yield Path(folder)


def free_port():
    with socket.create_server(("", 0)) as spare:
        return spare.getsockname()[1]


def start(argv, folder, env=None):
    """The folder is also its HOME, which keeps the user's settings and list of runs out of it."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {}), "HOME": str(folder)}
    env = {name: value for name, value in env.items() if not name.startswith("XDG_")}
    with open(folder / "output", "ab") as output:
        return subprocess.Popen(
            list(map(str, argv)), cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )


def timed(argv, folder, env=None):
    """Seconds from start to exit, and the exit status. One that hangs is asked to end."""
    began, process = time.monotonic(), start(argv, folder, env)
    alarm = threading.Timer(PATIENCE, process.terminate)  # `wait` with a timeout would poll
    alarm.start()
    try:
        status = process.wait()
    finally:
        alarm.cancel()
    return time.monotonic() - began, status


def give_up(what, folder):
    sys.exit(f"{what} failed:\n{(folder / 'output').read_text(errors='replace')[-3000:]}")


def in_turns(contenders, repeats):
    """Each once per round, in alternating order, so that a drift in the machine's speed favours none."""
    for round_ in range(repeats):
        yield from reversed(contenders) if round_ % 2 else contenders


def print_row(*cells, header=False):
    print("| " + " | ".join(cells) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")
