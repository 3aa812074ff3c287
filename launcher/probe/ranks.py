"""Decides whether this process is a rank, and if so sets up its heartbeat, output files and stack dumps.

The probe is in every Python process of the job, and a rank's helpers inherit its RANK. So a process that
claims a rank notes the strength of its claim in the environment, and a descendant needs a stronger one.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..shared import jsonlines
from ..shared.events import JoinedGroup, RankStarted
from ..shared.variables import BEATS_VARIABLE, NODE_VARIABLE, STACK_SIGNAL, TASKS_VARIABLE
from .patching import around_everywhere

if TYPE_CHECKING:
    from .core import Probe

OWNER_VARIABLE = "LAUNCHER_OWNER"
SCRIPT_VARIABLE = "LAUNCHER_SCRIPT"  # the pid of the outermost Python process
_AGENT = "torch.distributed.launcher.api"  # imported by torchrun, and by what is built on it
# The strengths of a claim: started with a RANK, seen to train, joined a process group.
NAMED, TRAINING, JOINED = 1, 2, 3


def install(torch: Any, probe: Probe) -> None:
    def init_process_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        claim_to_train(probe)
        return result

    if torch.distributed.is_available():
        around_everywhere(torch.distributed.distributed_c10d, "init_process_group", init_process_group)


def claim_at_start(probe: Probe) -> None:
    """Claim the rank that the environment names, if it names one."""
    os.environ.setdefault(SCRIPT_VARIABLE, str(os.getpid()))
    named, probe.found_torchrun = _named(), _AGENT in sys.modules
    probe.rank, probe.world = named or (node(), 1)
    if named:
        _claim(probe, NAMED, *named, own_streams=True)


def offer_stack(probe: Probe) -> None:
    """Let a process that has imported torch, and is no rank yet, show where a start that hangs stands."""
    if probe.active and OWNER_VARIABLE not in os.environ:
        faulthandler.register(STACK_SIGNAL, _open(probe.folder.node(node(), "stack")), all_threads=True)


def claim_to_train(probe: Probe) -> None:
    """Claim a rank for a process that has begun to train or has joined a process group."""
    with probe.guard("finding its rank"):
        distributed = sys.modules["torch"].distributed
        joined = distributed.is_available() and distributed.is_initialized()
        named = _named()
        if joined and (distributed.get_world_size() > 1 or not named):
            _claim(probe, JOINED, distributed.get_rank(), distributed.get_world_size(), own_streams=True)
        else:
            _claim(probe, JOINED if joined else TRAINING, *(named or (node(), 1)), own_streams=False)
        if joined:  # noted here, as a wrapper of the site's may have hidden `init_process_group` from us
            probe.joined |= distributed.get_world_size() > 1
            probe.emit(JoinedGroup(distributed.get_world_size()))


def claim_if_vacant(probe: Probe) -> None:
    """Claim the rank if no process has, for a single-process trainer that ends before its first step."""
    if could_train(probe) and not (probe.claimed or probe.folder.rank(probe.rank, "beat").exists()):
        _claim(probe, NAMED, probe.rank, probe.world, own_streams=False)


def could_train(probe: Probe) -> bool:
    """Whether this is a script that has imported torch, and not torchrun, a `python -c` or a fork."""
    is_agent = _AGENT in sys.modules and not probe.found_torchrun
    return not (sys.argv[:1] == ["-c"] or is_agent or probe.is_fork) and "torch" in sys.modules


def is_outermost() -> bool:
    """Whether no other Python process has started this one. A parent may have reasons to let it fail."""
    return os.environ.get(SCRIPT_VARIABLE) == str(os.getpid())


def is_worker() -> bool:
    """Whether `multiprocessing` has started this process, and it trains by itself."""
    module = sys.modules.get("multiprocessing")
    is_alone = os.environ.get(OWNER_VARIABLE) == f"{TRAINING}:{os.getpid()}"
    return bool(module and module.parent_process() and is_alone)


def is_helper() -> bool:
    """Whether this process descends from a rank."""
    return not os.environ.get(OWNER_VARIABLE, f":{os.getpid()}").endswith(f":{os.getpid()}")


def _named() -> tuple[int, int] | None:
    """The rank and the world size from the environment, as torchrun or srun sets them."""
    for sign, *names in (
        ("LOCAL_RANK", "RANK", "WORLD_SIZE"),
        (TASKS_VARIABLE, "SLURM_PROCID", "SLURM_NTASKS"),
    ):
        rank, world = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and sign in os.environ:
            return int(rank), int(world) if world.isdecimal() else 1
    return None


def node() -> int:
    return int(os.environ.get(NODE_VARIABLE, "0"))


def _claim(probe: Probe, strength: int, rank: int, world: int, own_streams: bool) -> None:
    held, _, holder = os.environ.get(OWNER_VARIABLE, "0:").partition(":")
    # The same pid and no claim yet: the rank has replaced itself through exec.
    after_exec = holder == str(os.getpid()) and not probe.claimed
    if not probe.active or (strength <= int(held) and not after_exec):
        return
    os.environ[OWNER_VARIABLE] = f"{strength}:{os.getpid()}"
    if own_streams:
        with probe.guard("giving the rank its own output files"):
            _redirect(probe, rank)
    if probe.claimed and (probe.rank, probe.world) == (rank, world):
        return
    first = not probe.claimed
    probe.claimed, probe.rank, probe.world = True, rank, world
    probe.losses.path = {world - 1: probe.folder.last_losses, 0: probe.folder.losses}.get(rank)
    is_daemon = is_worker() and sys.modules["multiprocessing"].current_process().daemon
    probe.emit(RankStarted(world, worker=is_worker(), daemon=is_daemon, node=node()))
    with probe.guard("telling its node of its rank"):
        claim = json.dumps({"pid": os.getpid(), "rank": rank})
        jsonlines.append(probe.folder.node(node(), "ranks"), claim.encode())
    with probe.guard("starting the heartbeat"):
        probe.beat.open(probe.folder.rank(rank, "beat"), os.environ.get(BEATS_VARIABLE))
    with probe.guard("preparing for stack dumps"):
        # faulthandler needs no GIL, so it answers even when the rank is stuck in native code.
        faulthandler.register(STACK_SIGNAL, _open(probe.folder.rank(rank, "stack")), all_threads=True)
    if first:
        probe.announce("claim")


def _redirect(probe: Probe, rank: int) -> None:
    """Send stdout and stderr to the rank's own files, if they now go to the node's.

    A pipe or a file of the user's choice stays as it is.
    """
    for descriptor, kind, stream in ((1, "out", sys.stdout), (2, "err", sys.stderr)):
        try:
            shared = os.path.samestat(os.fstat(descriptor), os.stat(probe.folder.node(node(), kind)))
        except OSError:
            continue
        if shared:
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
            own = _open(probe.folder.rank(rank, kind))
            os.dup2(own, descriptor)
            os.close(own)


def _open(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
