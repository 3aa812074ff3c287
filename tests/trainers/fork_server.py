"""Runs each script that a client asks for in a fork of this process. The client is `forked.py`."""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback


def serve(address, before_script=lambda: None):
    """Returns when stdin closes."""
    gc.freeze()  # or each fork's collections would copy all pages
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.bind(f"\0{address}")
        server.listen()
        print("ready", flush=True)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while server in select.select([server, sys.stdin], [], [])[0]:
            with server.accept()[0] as connection:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    try:
                        answer(connection, before_script)
                    except BaseException:
                        traceback.print_exc()
                    os._exit(0)


def answer(connection, before_script):
    """The ranks run one after the other, and end with their client."""
    message, streams, _, _ = socket.recv_fds(connection, 2**20, 3)
    request, statuses = json.loads(message), []
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for rank in range(request["ranks"] or 1):
        if not (pid := os.fork()):
            run(request, rank, before_script)
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if select.select([connection], [], [], 0.005)[0]:
                os.kill(pid, signal.SIGKILL)
                return
        statuses.append(os.waitstatus_to_exitcode(ended[1]))
    connection.send(str(next(filter(None, statuses), 0)).encode())


def run(request, rank, before_script):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    if request["ranks"]:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(request["ranks"]))
    sys.argv[:] = request["arguments"]
    before_script()
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    for thread in threading.enumerate()[1:]:
        if not thread.daemon:
            thread.join()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
