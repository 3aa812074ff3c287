"""Runs SLURM's commands on the host for a supervisor in a container, which usually has none.

`python -I -S relay.py srun …` becomes that srun, and leaves a server behind for as long as srun lives. Only
tasks on the same machine can reach it. It is run as a script, and so imports nothing of ours.
"""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress

VARIABLE = "LAUNCHER_RELAY"
_COMMANDS = ("sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue")
_CREDENTIALS = struct.Struct("iII")  # pid, user, group
_PREFERENCES = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_")

Done = subprocess.CompletedProcess[str]


def run_here(argv: list[str], timeout: float) -> Done:
    # A user's preferences for these commands would filter or reformat the answers.
    env = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
    try:
        return subprocess.run(
            argv,
            env=env | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
    except OSError as error:
        return Done(argv, 1, "", f"cannot run {argv[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return Done(argv, 1, "", f"{argv[0]} did not answer in {timeout:g} s")


def run(argv: list[str], timeout: float) -> Done:
    """Run the command through the relay if one answers, and otherwise here."""
    if name := os.environ.get(VARIABLE):
        with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as server:
            server.settimeout(timeout + 5)
            server.connect(f"\0{name}")
            if is_ours(server):
                server.sendall(json.dumps([argv, timeout]).encode() + b"\n")
                with server.makefile("rb") as answer:
                    return Done(argv, *json.load(answer))
    return run_here(argv, timeout)


def is_ours(peer: socket.socket) -> bool:
    """An abstract address has no permissions, so each side checks the other's user."""
    data = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(data)[1] == os.geteuid())


def _serve(listener: socket.socket, srun: int) -> None:
    # It is most needed when the job is signalled. Handlers, unlike SIG_IGN, are not inherited.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    listener.settimeout(0.5)
    while os.getppid() == srun:
        with suppress(OSError, ValueError), listener.accept()[0] as client, client.makefile("rb") as request:
            if is_ours(client):
                argv, timeout = json.loads(request.readline())
                if argv[0] in _COMMANDS:
                    done = run_here(argv, timeout)
                    client.sendall(json.dumps([done.returncode, done.stdout, done.stderr]).encode())


def main(argv: list[str]) -> None:
    name, srun = f"launcher-relay-{os.urandom(8).hex()}", os.getpid()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        if os.fork() == 0:
            _serve(listener, srun)
            return
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], argv, os.environ | {VARIABLE: name})


if __name__ == "__main__":
    main(sys.argv[1:])
