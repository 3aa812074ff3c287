"""A fork server that has imported torch: `forking.py SOCKET`. It saves some seconds in every attempt."""

import sys

from _launcher.probe import install
from fork_server import serve

install.prepare()

import numpy  # noqa: E402, F401
import torch  # noqa: E402


def join_the_attempt():
    torch.seed()
    install.activate()


torch.set_num_threads(1)
torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)  # the first one imports much of torch
serve(sys.argv[1], join_the_attempt)
