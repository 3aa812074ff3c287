"""A connection between two supervisors: signed messages, and heartbeats both ways."""

import hmac
import itertools
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from launcher.supervisor.multinode.protocol import Alive, Hello, Message, decode, encode

BEAT = 1.0  # seconds
LARGEST = 256 * 2**20
_LARGEST_HELLO = 256
_SIZE = 4
_DIGEST = 32


class Link:
    """An authenticated connection. The constructor raises OSError unless the peer knows the secret.

    Each side's messages are numbered, and signed by HMAC-SHA256 with a key made from the secret and both
    sides' random bytes, so none can be replayed, reflected or changed. They are not encrypted.
    """

    def __init__(self, connection: socket.socket, secret: bytes, node: int, silence: float) -> None:
        self._socket = connection
        self._silence = silence
        self._unread = bytearray()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._sent, self._received = itertools.count(), itertools.count()
        try:
            connection.settimeout(BEAT)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.peer = self._greet(secret, node)
        except OSError:
            connection.close()
            raise

    def listen(self, deliver: Callable[[Message | None], None]) -> None:
        """Hand over each message from a thread, and None when the peer is gone."""
        self._writer.start()
        threading.Thread(target=self._read_all, args=(deliver,), daemon=True).start()

    def send(self, message: Message) -> None:
        """Never waits and never fails: a broken link shows in `listen`."""
        self._outbox.put(encode(message))

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)
        if self._writer.ident is None:
            self._socket.close()

    def _greet(self, secret: bytes, node: int) -> int:
        ours = os.urandom(_DIGEST)
        self._socket.sendall(ours)
        theirs = self._read(_DIGEST)
        role, other = (b"leader", b"follower") if node == 0 else (b"follower", b"leader")
        self._our_key = hmac.digest(secret, role + ours + theirs, "sha256")
        self._their_key = hmac.digest(secret, other + theirs + ours, "sha256")
        self._write(encode(Hello(node)))
        hello = self._receive(_LARGEST_HELLO)
        if not isinstance(hello, Hello):
            raise ConnectionError("the peer did not introduce itself")
        return hello.node

    def _read_all(self, deliver: Callable[[Message | None], None]) -> None:
        try:
            with suppress(OSError):
                while True:
                    if not isinstance(message := self._receive(LARGEST), Alive):
                        deliver(message)
        finally:
            self.close()
            deliver(None)
            self._writer.join()
            self._socket.close()

    def _write_all(self) -> None:
        with suppress(OSError):
            while (data := self._next()) is not None:
                self._write(data)

    def _next(self) -> bytes | None:
        try:
            return self._outbox.get(timeout=BEAT)
        except Empty:
            return encode(Alive())

    def _write(self, data: bytes) -> None:
        signature = _sign(self._our_key, next(self._sent), data)
        rest = memoryview(len(data).to_bytes(_SIZE, "big") + signature + data)
        while rest:
            with suppress(TimeoutError):  # whether the peer is gone is the reader's to say
                rest = rest[self._socket.send(rest) :]

    def _receive(self, largest: int) -> Message:
        header = self._read(_SIZE + _DIGEST)
        size = int.from_bytes(header[:_SIZE], "big")
        if size > largest:
            raise ConnectionError("the peer's message is too large")
        data = self._read(size)
        if not hmac.compare_digest(header[_SIZE:], _sign(self._their_key, next(self._received), data)):
            raise ConnectionError("the peer does not know this run's secret")
        try:
            return decode(data)
        except ValueError as error:
            raise ConnectionError(f"the peer runs another version of the launcher: {error}") from error

    def _read(self, size: int) -> bytes:
        # Silence is counted in beats, not by the clock, so that a suspended job finds its peers alive.
        quiet = 0.0
        while len(self._unread) < size:
            try:
                part = self._socket.recv(2**16)
            except TimeoutError:
                quiet += BEAT
                if quiet >= self._silence:
                    raise
                continue
            if not part:
                raise ConnectionError("the peer has closed the connection")
            self._unread += part
            quiet = 0.0
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data


def _sign(key: bytes, number: int, data: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8, "big") + data, "sha256")
