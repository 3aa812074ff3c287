"""Runs the real torchrun in a fork of the server, patched to start a client where it would start Python."""

from __future__ import annotations

import socket
import sys
import time
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

from . import client

LAZY_IMPORTS = ("torch.distributed.elastic.rendezvous.static_tcp_rendezvous", "encodings.idna")
STORE_PATIENCE = 2.0  # seconds, after which the waiting is left to torch


def prepare() -> None:
    """Do once, in the server, the slow set-up that every torchrun agent would otherwise repeat."""
    with suppress(Exception):  # the agent will meet the same error, and report it
        import_module("torch.distributed.run").get_args_parser()  # compiles its patterns
        for name in LAZY_IMPORTS:
            import_module(name)


def run(module: str, address: str) -> None:
    torchrun: Any = import_module("torch.distributed.run")
    config_from_args = torchrun.config_from_args

    def with_clients(options: Any) -> tuple:
        config, program, arguments = config_from_args(options)
        if program == sys.executable and client.parse(arguments):
            arguments = [*client.options(address, "rank"), *arguments]
        if options.node_rank:
            _await_store(options.master_addr, options.master_port)
        return config, program, arguments

    torchrun.config_from_args = with_clients
    socket.getfqdn = lru_cache(socket.getfqdn)  # the agent asks the name server for each of its events
    import_module(module).main()


def _await_store(host: str, port: int) -> None:
    """Wait until the first node's store accepts connections.

    Warm nodes start within milliseconds of each other, and torch makes one that is early back off for a
    second.
    """
    deadline = time.monotonic() + STORE_PATIENCE
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, port), STORE_PATIENCE):
            return
        time.sleep(0.005)
