"""Reads a rank's stack: which line of the user's it stands at, and whether it waits for other ranks."""

import linecache
import re
from itertools import takewhile

from launcher.diagnosis import lines
from launcher.diagnosis.tracebacks import LIBRARY, parse_frame
from launcher.shared.positions import Call

THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .{0,200}most recent call first\):", re.MULTILINE)
OURS = re.compile(r"/_?launcher/(?:probe|warm)/")
BACKWARD = re.compile(r"torch/autograd/(?:graph|__init__)\.py")
COMMUNICATES = re.compile(
    r"torch/(?:distributed/(?:distributed_c10d|rendezvous|utils|elastic/)|nn/parallel/distributed)"
)
# Under NCCL a rank waits wherever it next reads from the device.
MAY_WAIT = re.compile(r"torch/(?:autograd/|distributed/|nn/modules/_functions|cuda/)")
READS_DEVICE = re.compile(r"\.(?:item|cpu|tolist|synchronize|wait|is_completed|query)\(")
WAITS_FOR_WORKER = ("_try_get_data", "_get_data", "_shutdown_workers")


def main_thread(dump: str) -> list[Call]:
    """The main thread's frames in a dump by faulthandler, which prints that thread last."""
    threads = THREAD.split(dump)[1:]
    frames = map(parse_frame, lines.split(threads[-1].partition("\n\n")[0] if threads else ""))
    return [(frame.path, frame.line, frame.name) for frame in frames if frame]


def without_ours(stack: list[Call]) -> list[Call]:
    return [call for call in stack if not OURS.search(call[0])]


def in_backward(stack: list[Call]) -> bool:
    """Also in a hook that the backward pass has called, as FSDP's are."""
    return any(BACKWARD.search(path) for path, _, _ in stack)


def in_ddp_forward(stack: list[Call], past_users: bool) -> bool:
    """In DDP's own forward pass or, with `past_users`, also in the model's code that it has called."""
    stack = stack if past_users else list(takewhile(lambda call: not _users([call]), stack))
    return any(name == "forward" and path.endswith("nn/parallel/distributed.py") for path, _, name in stack)


def communicates(stack: list[Call]) -> bool:
    return any(COMMUNICATES.search(path) for path, _, _ in without_ours(stack)[:1])


def may_wait(stack: list[Call]) -> bool:
    """Whether a rank that waits for a collective could stand here. For when torch records none."""
    return any(
        MAY_WAIT.search(path) or READS_DEVICE.search(linecache.getline(path, line))
        for path, line, _ in without_ours(stack)[:1]
    )


def waits_for_worker(stack: list[Call]) -> bool:
    return any(name in WAITS_FOR_WORKER and path.endswith("dataloader.py") for path, _, name in stack)


def own_work(stack: list[Call]) -> list[Call]:
    """The frames of what a loader's worker is doing. Empty if it waits for its next index."""
    names = [name for _, _, name in stack]
    own = stack[: names.index("_worker_loop")] if "_worker_loop" in names else []
    return [] if any(path.endswith("multiprocessing/queues.py") for path, _, _ in own[-1:]) else own


def place(stack: list[Call]) -> str | None:
    """The innermost line of the user's or, if there is none, of all: `train.py:84: loss.backward()`."""
    for path, line, name in (_users(stack) or without_ours(stack))[:1]:
        if not line:  # a command, and no frame
            return f"{path}: {lines.cut(name, 300)}"
        source = lines.cut(linecache.getline(path, line).strip(), 300)
        return f"{path.rpartition('/')[2]}:{line}: {source or 'in ' + name}"
    return None


def functions(stack: list[Call]) -> str:
    """The user's innermost functions, as ` in evaluate() > score()`. Empty at a script's top level."""
    names = [f"{name}()" for _, line, name in _users(stack) if line and not name.startswith("<")]
    return f" in {' > '.join(reversed(names[:3]))}" if names else ""


def _users(stack: list[Call]) -> list[Call]:
    return [call for call in without_ours(stack) if not LIBRARY.search(call[0])]
