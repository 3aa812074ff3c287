#!/usr/bin/env python3
"""Measures `launch diagnose` on very large logs: speed by CPU time, peak memory, and whether it is right.

The cause stands at the log's start, middle or end, or among caught tracebacks. Start-up is included.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

CAUSE = b"""Traceback (most recent call last):
  File "train.py", line 90, in <module>
    main()
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
"""
CAUGHT = b"""Traceback (most recent call last):
  File "train.py", line 40, in preview
    show(sample)
KeyError: 'image'
"""
ECHO = b"[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)\n"


def megabyte(number: int, noisy: bool) -> bytes:
    draw = random.Random(number).random
    lines = (
        f"[rank{step % 8}]: 03:04:05 INFO step {number}{step:05} | loss {draw():.4f} | lr {draw():.2e} | "
        f"{step % 100}%|████▌     | {step}/100000 [00:41<10:02, 9.81it/s]\n".encode()
        + (CAUGHT if noisy and step % 20 == 0 else b"")
        for step in range(9000)
    )
    data = b"".join(lines)
    return data[: data.rindex(b"\n[rank", 0, 10**6) + 1]


def write(path: Path, size: int, cause_at: int, noisy: bool = False, one_line: bool = False) -> None:
    pieces = [megabyte(number, noisy) for number in range(4)]
    with path.open("wb") as file:
        for number in range(size + 1):
            data = (CAUSE if number == cause_at else b"") + (pieces[number % 4] if number < size else ECHO)
            file.write(data.replace(b"\n", b" ") if one_line else data)


def measure(path: Path) -> tuple[str, float, float]:
    """The class, CPU seconds with start-up, and peak MB."""
    command = [sys.executable, "-m", "launcher", "diagnose", "--json", str(path)]
    child = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert child.stdout
    answer = json.loads(child.stdout.read())
    usage = os.wait4(child.pid, 0)[2]
    return answer["class"], usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    size = parser.parse_args().megabytes
    cases = {
        "a few lines": {"size": 0, "cause_at": 0},
        "cause at the start": {"size": size, "cause_at": 0},
        "cause in the middle": {"size": size, "cause_at": size // 2},
        "cause at the end": {"size": size, "cause_at": size},
        "among caught tracebacks": {"size": size, "cause_at": size // 2, "noisy": True},
        "one line": {"size": size // 5, "cause_at": size // 10, "one_line": True},
    }
    failed = False
    print(f"{'log':<26}{'MB':>6}{'CPU s':>8}{'MB/s':>7}{'peak MB':>9}  class")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.log"
        for name, case in cases.items():
            write(path, **case)
            megabytes = path.stat().st_size / 10**6
            cls, seconds, peak = measure(path)
            print(f"{name:<26}{megabytes:6.0f}{seconds:8.2f}{megabytes / seconds:7.0f}{peak:9.0f}  {cls}")
            failed |= cls != "cuda_oom" or peak > 100 or seconds > max(0.3, megabytes / 100)
    return failed


if __name__ == "__main__":
    sys.exit(main())
