"""Stands for `python SCRIPT ARGUMENTS`, which the server in `forking.py` runs. RANKS says how many times."""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect("\0" + os.environ["FORKING_SERVER"])
    request = {"cwd": os.getcwd(), "env": dict(os.environ), "arguments": sys.argv[1:]}
    socket.send_fds(server, [json.dumps(request).encode()], [1, 2])
    status = int(server.recv(16))
if status < 0:
    os.kill(os.getpid(), -status)
sys.exit(status)
