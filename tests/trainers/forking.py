"""Imports torch once, then forks the ranks of each script that a client asks for: `forking.py SOCKET`.

That spares the tests of checkpoints some seconds for every attempt. The client is `forked.py`.
"""

import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback

from _launcher.probe import install

install.prepare()

import numpy  # noqa: E402, F401
import torch  # noqa: E402

torch.set_num_threads(1)
torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)  # the first one imports much of torch


def rank_main(request, rank):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    if "RANKS" in os.environ:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=os.environ["RANKS"])
    sys.argv[:] = request["arguments"]
    torch.seed()
    install.activate()
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    for thread in threading.enumerate()[1:]:
        thread.join()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def serve(connection):
    """The ranks run one after the other, and end with their client."""
    message, streams, _, _ = socket.recv_fds(connection, 2**20, 2)
    request, statuses = json.loads(message), []
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
    for rank in range(int(request["env"].get("RANKS", 1))):
        if not (pid := os.fork()):
            rank_main(request, rank)
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if select.select([connection], [], [], 0.005)[0]:
                os.kill(pid, signal.SIGKILL)
                return
        statuses.append(os.waitstatus_to_exitcode(ended[1]))
    connection.send(str(next(filter(None, statuses), 0)).encode())


with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.bind(f"\0{sys.argv[1]}")
    server.listen()
    print("ready", flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while server in select.select([server, sys.stdin], [], [])[0]:
        with server.accept()[0] as connection:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                try:
                    serve(connection)
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
