"""How followers find the leader.

The leader listens on a port that the kernel picks, and leaves that port and a fresh secret in a file that
only the owner can read. Once all have joined, it removes the file and closes the port.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import msgspec

from launcher.shared.fileio import write_atomically
from launcher.supervisor.multinode.link import Link

_POLL = 0.1


@dataclass
class LeaderAddress:
    """The content of that file."""

    address: str
    port: int
    secret: bytes


@dataclass
class Discovery:
    """Connects the supervisors of one job step: the leader calls `host`, and each follower `join`."""

    file: Path  # of this job step alone, on a file system that all nodes see
    silence: float  # seconds after which a peer counts as gone
    patience: float = 300.0  # seconds for everyone to arrive

    def host(self, address: str, followers: int, signals: list[int], interface: str = "") -> Iterator[Link]:
        """Yield a link to each follower as it connects, until all have, time is up or a signal arrives."""
        arrivals: SimpleQueue[Link] = SimpleQueue()
        missing = set(range(1, followers + 1))
        both = not interface and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        with socket.create_server((interface, 0), family=family, backlog=4096, dualstack_ipv6=both) as server:
            server.settimeout(_POLL)
            leader = LeaderAddress(address, server.getsockname()[1], os.urandom(32))
            write_atomically(self.file, msgspec.json.encode(leader), mode=0o600)
            for _ in self._while_patient(signals):
                with suppress(TimeoutError, ConnectionError):
                    # A thread each, so that a port scanner that says nothing holds nobody up.
                    caller = (server.accept()[0], leader.secret, arrivals)
                    threading.Thread(target=self._admit, args=caller, daemon=True).start()
                while not arrivals.empty():
                    link = arrivals.get()
                    if link.peer in missing:
                        missing.remove(link.peer)
                        yield link
                    else:
                        link.close()
                if not missing:
                    break
        self.file.unlink(missing_ok=True)

    def join(self, node: int, signals: list[int]) -> Link:
        """Raises OSError, with the latest obstacle, if the leader cannot be reached."""
        obstacle: Exception | str = "stopped by a signal"
        for _ in self._while_patient(signals):
            try:
                os.listdir(self.file.parent)  # or NFS goes on believing that the file is not there
                leader = msgspec.json.decode(self.file.read_bytes(), type=LeaderAddress)
                connection = socket.create_connection((leader.address, leader.port), self.silence)
                return Link(connection, leader.secret, node, self.silence)
            except (OSError, msgspec.DecodeError) as error:
                obstacle = error
                time.sleep(_POLL)
        raise ConnectionError(f"cannot reach the leader: {obstacle}")

    def _admit(self, connection: socket.socket, secret: bytes, arrivals: SimpleQueue[Link]) -> None:
        with suppress(OSError):
            arrivals.put(Link(connection, secret, 0, self.silence))

    def _while_patient(self, signals: list[int]) -> Iterator[None]:
        deadline = time.monotonic() + self.patience
        while time.monotonic() < deadline and not signals:
            yield
