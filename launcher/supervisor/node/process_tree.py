"""Starting a command so that none of its processes outlives the supervisor, and finding and ending them."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

REAPER = Path(__file__).with_name("reaper.py")
KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
KILL_TIMEOUT = 30.0  # seconds; a process in the GPU driver or on a dead mount takes its time to die


class Start(NamedTuple):
    """A command to start, and the files to which its output is appended."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    stdout: str
    stderr: str


def start_reaper(start: Start, descriptor: int) -> subprocess.Popen[bytes]:
    """Start the command under a reaper, which reports to the socket `descriptor` until that closes."""
    reaper = [sys.executable, "-I", "-S", str(REAPER), str(descriptor), str(Path(psutil.__file__).parents[1])]
    with open(start.stdout, "ab") as out, open(start.stderr, "ab") as err:
        # In its own session, Ctrl-C reaches only the supervisor, which decides what it means.
        return subprocess.Popen(
            [*reaper, *start.argv],
            env=start.env,
            cwd=start.cwd,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            pass_fds=[descriptor, *_mpi_socket(start.env)],
            start_new_session=True,
        )


def _mpi_socket(env: dict[str, str]) -> list[int]:
    """The descriptor through which srun lets a task's MPI library find its peers."""
    return (
        [int(env["PMI_FD"])] if "PMI_RANK" in env and os.path.exists(f"/dev/fd/{env.get('PMI_FD')}") else []
    )


class ProcessTree:
    """A command and all its descendants, under a reaper process (`reaper.py`).

    `delegate` has another process call `start_reaper`, and returns the reaper's pid.
    """

    def __init__(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: Path | str,
        stdout: Path,
        stderr: Path,
        on_exit: Callable[[], None] | None = None,
        delegate: Callable[[Start, int], int] | None = None,
    ) -> None:
        self.exit_code: int | None = None
        self._socket, theirs = socket.socketpair()
        self._child: subprocess.Popen[bytes] | None = None
        start = Start(argv, env, str(cwd), str(stdout), str(stderr))
        with theirs:
            if delegate:
                self._root = psutil.Process(delegate(start, theirs.fileno()))
            else:
                self._child = start_reaper(start, theirs.fileno())
                self._root = psutil.Process(self._child.pid)
        self._seen: list[psutil.Process] = []
        self._listener = threading.Thread(target=self._listen, args=[on_exit], daemon=True)
        self._listener.start()

    def _listen(self, on_exit: Callable[[], None] | None) -> None:
        self.exit_code = int(self._socket.recv(32) or -signal.SIGKILL)
        if on_exit:
            on_exit()

    def processes(self) -> list[psutil.Process]:
        """The live processes, the command first. Earlier ones are remembered in case the reaper is killed."""
        found = descendants(self._root)
        self._seen = found + [process for process in self._seen if process not in found and is_alive(process)]
        return self._seen

    def end(self, patience: float = KILL_TIMEOUT) -> None:
        if self.exit_code != 0:
            kill(self.processes(), patience)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        send([self._root], signal.SIGCONT)
        # The reaper's exit closes the socket, which is noticed sooner than by polling for it.
        self._listener.join(patience)
        with suppress(OSError):
            self._socket.settimeout(patience)
            self._socket.recv(1)
            # For what a killed reaper left behind. Until it is reaped, its pid can name no other group.
            os.killpg(self._root.pid, signal.SIGKILL)
        if self._child:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(1)
        self._socket.close()


def descendants(root: psutil.Process) -> list[psutil.Process]:
    """Parents before their children."""
    family = [root] if root.is_running() else []
    for parent in family:  # grows as it goes
        with suppress(OSError, psutil.Error):
            family += _children(parent)
    return family[1:]


def _children(parent: psutil.Process) -> list[psutil.Process]:
    # psutil reads the whole process table for this, which on a busy node is slower than a warm restart.
    if not KERNEL_LISTS_CHILDREN:
        return parent.children()
    children = []
    for task in os.listdir(f"/proc/{parent.pid}/task"):
        with suppress(OSError), open(f"/proc/{parent.pid}/task/{task}/children") as file:
            for pid in file.read().split():
                with suppress(psutil.Error):
                    children.append(psutil.Process(int(pid)))
    return children


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil refuses a pid that has gone to another process
            process.send_signal(number)


def kill(processes: list[psutil.Process], patience: float = KILL_TIMEOUT) -> None:
    """Kill the processes and wait until they are gone, so that their memory and devices are free."""
    # Frozen first, or the survivors would report the deaths of the others as failures of their own.
    send(processes, signal.SIGSTOP)
    send(processes, signal.SIGKILL)
    deadline = time.monotonic() + patience
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.002)
