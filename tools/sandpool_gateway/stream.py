"""The bytes of one connection, which can be looked at before they are taken."""

import socket
from contextlib import suppress
from typing import Protocol

from . import limits

PIECE_BYTES = 32 * limits.KIB


class Channel(Protocol):
    """A guest may vanish at any moment, so a channel takes every failure for the end, and raises nothing."""

    def receive(self) -> bytes: ...

    def send(self, data: bytes) -> None: ...

    def end(self) -> None:
        """Tells the guest that no more will be sent."""


class Plain:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        connection.settimeout(limits.SILENT_SECONDS)

    def receive(self) -> bytes:
        try:
            return self._connection.recv(PIECE_BYTES)
        except OSError:
            return b""

    def send(self, data: bytes) -> None:
        with suppress(OSError):
            self._connection.sendall(data)

    def end(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)


class Stream:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.unread = b""
        self._has_ended = False

    def fetch(self) -> bool:
        """Adds to `unread`, and returns whether there was more."""
        piece = b"" if self._has_ended else self.channel.receive()
        self.unread += piece
        self._has_ended = not piece
        return bool(piece)

    def peek(self, count: int) -> bytes:
        """Returns fewer bytes only if the stream ends first."""
        while len(self.unread) < count and self.fetch():
            pass
        return self.unread[:count]

    def take(self, count: int) -> bytes:
        taken = self.peek(count)
        self.unread = self.unread[count:]
        return taken

    def take_piece(self) -> bytes:
        self.peek(1)
        return self.take(len(self.unread))

    def skip(self, count: int) -> None:
        while count > 0 and (taken := self.take(min(count, PIECE_BYTES))):
            count -= len(taken)

    def skip_rest(self) -> None:
        while self.take_piece():
            pass
