"""Asks whether this machine is sick: nvidia-smi for its GPUs, and the site's own `node_check`."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from launcher.supervisor.node.interface import Health
from launcher.supervisor.node.process_tree import ProcessTree
from launcher.util.tail import last_text

SMI_TIMEOUT, CHECK_TIMEOUT = 20.0, 120.0  # seconds
SMI_QUERY = ["--query-gpu=index,name,ecc.errors.uncorrected.volatile.total", "--format=csv,noheader"]
# A wrong argument, an unsupported query, no permission, a library that is too old, or no such program.
SMI_CANNOT_TELL = (2, 3, 4, 12, 13, 126, 127)
SMI_FAULTS = ("GPU is lost", "GPU requires reset", "Unknown Error", "ERR!", "fallen off the bus")


def ask_gpus(output: Path, is_interrupted: Callable[[], bool]) -> Health:
    if not shutil.which("nvidia-smi"):
        return Health()
    status, lines = _run(["nvidia-smi", *SMI_QUERY], Path("/"), output, SMI_TIMEOUT, is_interrupted)
    if status is None:
        return Health(None if is_interrupted() else f"nvidia-smi did not answer within {SMI_TIMEOUT:g} s")
    faults = [line for line in lines if any(fault in line for fault in SMI_FAULTS)]
    if faults or status not in (0, *SMI_CANNOT_TELL):
        return Health(f"nvidia-smi says: {next(iter(faults or lines), f'exit status {status}')}")
    # The count may be old, or another job's, so it is no verdict.
    rows = [line.rpartition(", ") for line in lines if status == 0]
    counted = [(gpu, count) for gpu, _, count in rows if count.isdecimal() and int(count)]
    return Health(remarks=[f"nvidia-smi: GPU {gpu} has had {n} uncorrected ECC errors" for gpu, n in counted])


def ask_site(check: list[str], cwd: Path, output: Path, is_interrupted: Callable[[], bool]) -> Health:
    status, lines = _run(check, cwd, output, CHECK_TIMEOUT, is_interrupted)
    if status == 0 or is_interrupted():
        return Health()
    if status in (126, 127):  # or a misspelt name would exclude every node
        return Health(remarks=[f"node_check cannot be run: {''.join(lines[-1:])}"])
    ending = f"took over {CHECK_TIMEOUT:g} s" if status is None else f"ended with status {status}"
    return Health(": ".join([f"node_check {ending}", *lines[-1:]]))


def _run(
    argv: list[str], cwd: Path, output: Path, seconds: float, is_interrupted: Callable[[], bool]
) -> tuple[int | None, list[str]]:
    """The exit status, which is None if the time ran out or it was interrupted, and the lines printed."""
    try:
        output.write_bytes(b"")
        tree = ProcessTree(argv, dict(os.environ), cwd, output, output)
    except OSError as error:
        return 126, [str(error)]
    deadline = time.monotonic() + seconds
    while tree.exit_code is None and time.monotonic() < deadline and not is_interrupted():
        time.sleep(0.02)
    status = tree.exit_code
    tree.end(patience=1.0)  # on a sick node it may never die
    return status, [line.strip()[:300] for line in last_text(output, 2**14).splitlines() if line.strip()]
