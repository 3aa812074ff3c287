"""The client that runs in place of `python ARGUMENTS`, and has the server fork the real process.

It passes signals on to that process, and ends as it does. Two clients start one after the other in every
restart. So this file runs outside its package and with `-S`, and uses the bare C modules: not importing
`enum` halves its start-up time.
"""

from __future__ import annotations

import _signal
import _socket
import marshal
import os
import resource
import select
import sys

PATIENCE_VARIABLE = "LAUNCHER_PATIENCE"  # the seconds that a cold start took
TOO_SLOW = "the fork server took longer over its imports than a cold start"
TICK, QUIET = 0.25, 2.0  # seconds: between two looks at the server, and before a wait is reported
RUNNING_FACTOR = 4  # a server that runs does a cold start's own work, but may not do so for ever
INT = 4  # bytes
FORWARDED = ("HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "TERM")


def options(address: str, role: str) -> list[str]:
    """The options that make `python` a client. `role` is agent, rank or command."""
    folder = os.path.dirname(os.path.abspath(__file__))
    code = f"import sys; sys.path.append({folder!r}); import client; client.main({address!r}, {role!r})"
    # All begin with a dash, because torchrun names the job after the first word that does not.
    return ["-I", "-S", f"-c{code}"]


def parse(arguments: list[str]) -> tuple[bool, list[str]] | None:
    """Split Python's arguments into whether they use `-m`, and the program with its own arguments.

    Returns None if there are other options for the interpreter than `-u`.
    """
    words = arguments[arguments[:1] == ["-u"] :]
    if len(words) > 1 and words[0] == "-m":
        return True, words[1:]
    return (False, words) if words and words[0].endswith(".py") and words[0][0] != "-" else None


def socket_name(address: str, slot: int) -> str:
    # An abstract name leaves no file behind and fits whatever the length of TMPDIR.
    return f"\0{address}-{slot}"


def peer(connection: _socket.socket) -> int:
    """The pid at the other end. An abstract socket has no permissions, so each end checks the user."""
    fields = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    if fields[1] != os.geteuid():
        raise PermissionError("it belongs to another user")
    return fields[0]


def send(
    connection: _socket.socket, message: tuple | dict | int, descriptors: list[int] | None = None
) -> None:
    data = marshal.dumps(message)
    numbers = b"".join(number.to_bytes(INT, sys.byteorder) for number in descriptors or ())
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if numbers else []
    connection.sendmsg([len(data).to_bytes(INT, "big")], rights)
    connection.sendall(data)


def receive(connection: _socket.socket) -> tuple:
    """A message, and the descriptors that came with it."""
    header, rights, _, _ = connection.recvmsg(INT, _socket.CMSG_SPACE(3 * INT))
    length, data = int.from_bytes(header, "big"), b""
    while len(data) < length and (part := connection.recv(length - len(data))):
        data += part
    if not header or len(data) < length:
        raise ConnectionError("it hung up")
    return marshal.loads(data), [
        number for _, _, numbers in rights for number in memoryview(numbers).cast("i")
    ]


def _is_ready(connection: _socket.socket, server: int, seconds: float) -> bool:
    if select.select([connection], [], [], seconds)[0]:
        return True
    os.killpg(server, _signal.SIGCONT)  # a server that somebody has stopped would never answer
    return False


def _wait(connection: _socket.socket, server: int) -> tuple:
    while not _is_ready(connection, server, 1):
        pass
    return receive(connection)[0]


def _await_imports(connection: _socket.socket, server: int) -> None:
    """Wait for a server that is still importing, or start cold once that would have been quicker."""
    patience, waited, idle = float(os.environ.get(PATIENCE_VARIABLE, "inf")), 0.0, 0.0
    while not _is_ready(connection, server, TICK):
        with open(f"/proc/{server}/stat", "rb") as file:
            is_running = file.read().rpartition(b") ")[2].startswith(b"R")
        waited, idle = waited + TICK, 0.0 if is_running else idle + TICK
        if waited == QUIET:
            _note("waiting", "waits for the fork server to finish its imports")
        if waited > patience * (1 if idle > 2 * TICK else RUNNING_FACTOR):
            _start_cold(TOO_SLOW)


def _inheritance(role: str) -> dict:
    """All that a process started in our place would have got from its parent."""
    umask = os.umask(0)
    os.umask(umask)
    limits = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    return {
        "role": role,
        "python": sys.executable,
        "arguments": sys.argv[1:],
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "umask": umask,
        "limits": {limit: resource.getrlimit(limit) for limit in limits},
        "cores": os.sched_getaffinity(0),
        "nice": os.nice(0),
        "ignored": {n for n in _signal.valid_signals() if _signal.getsignal(n) == _signal.SIG_IGN},
        "blocked": _signal.pthread_sigmask(_signal.SIG_BLOCK, []),
    }


def _note(kind: str, value: str) -> None:
    import json

    with open(os.environ["LAUNCHER_WARM"].partition(":")[2], "a") as file:
        file.write(json.dumps({"kind": kind, "value": value}) + "\n")


def _start_cold(reason: str) -> None:
    """Note why there is no fork, and replace this process with an ordinary Python."""
    try:
        _note("cold", reason)
    finally:
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


def _end_like(status: int) -> None:
    """End with the same exit code, or by the same signal, as the wait status says."""
    if os.WIFEXITED(status):
        os._exit(os.WEXITSTATUS(status))
    number = os.WTERMSIG(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the core that matters
    if number != _signal.SIGKILL:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    os.kill(os.getpid(), number)


def _mirror(connection: _socket.socket, server: int, pid: int, whole_group: bool) -> int:
    """Pass signals on until the process has ended. Returns its wait status."""

    def forward(number: int, frame: object = None) -> None:
        try:
            os.kill(-pid if whole_group else pid, number)
        except ProcessLookupError:
            return

    for name in FORWARDED:
        _signal.signal(getattr(_signal, f"SIG{name}"), forward)
    try:
        return _wait(connection, server)[1]
    except OSError:
        forward(_signal.SIGKILL)
        os.write(2, b"[launch] The fork server has died, and this process with it.\n")
        return _signal.SIGKILL


def main(address: str, role: str) -> None:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(socket_name(address, int(os.environ["LOCAL_RANK"]) if role == "rank" else 0))
        server = peer(connection)
        # Nothing is asked before the greeting, so a request is never served after we have given up on it.
        _await_imports(connection, server)
        answer, value = _wait(connection, server)
        if answer == "ready":
            send(connection, _inheritance(role), descriptors=[0, 1, 2])
            answer, value = _wait(connection, server)
    except OSError as error:
        answer, value = "refused", f"the fork server did not answer: {error.strerror or error}"
    if answer != "started":
        _start_cold(value if answer == "refused" else "the fork server did not answer: its fork has died")
    # torchrun signals a rank's whole process group, loader workers included.
    _end_like(_mirror(connection, server, value, role == "rank"))
