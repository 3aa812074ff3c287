"""Stands for `python SCRIPT ARGUMENTS`, which a fork server runs: `forked.py [@SOCKET] SCRIPT ARGUMENTS`.

Without a socket it is a trainer: FORKING_SERVER names the server, and RANKS says how many times it runs.
"""

import json
import os
import socket
import sys

if sys.argv[1].startswith("@"):
    address, ranks = sys.argv.pop(1)[1:], 0
else:
    address, ranks = os.environ["FORKING_SERVER"], int(os.environ.get("RANKS", 0))
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect("\0" + address)
    request = {"cwd": os.getcwd(), "env": dict(os.environ), "arguments": sys.argv[1:], "ranks": ranks}
    socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
    status = int(server.recv(16))
if status < 0:
    os.kill(os.getpid(), -status)
sys.exit(status)
