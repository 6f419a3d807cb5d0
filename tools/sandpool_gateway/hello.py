"""Finds the server's name in a TLS greeting. OpenSSL would tell it only for a greeting that it accepts."""

from . import limits
from .stream import Stream
from .text import printable

HANDSHAKE = b"\x16\x03"
CLIENT_HELLO = b"\x01"
SERVER_NAME = b"\0\0"
RECORD_HEADER_BYTES = 5


class Fields:
    """Reads past the end give nothing, so a greeting that is cut short or lies about a length only lacks a name."""

    def __init__(self, data: bytes) -> None:
        self.rest = data

    def fixed(self, count: int) -> bytes:
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def sized(self, length_bytes: int) -> bytes:
        return self.fixed(int.from_bytes(self.fixed(length_bytes)))


def is_next(stream: Stream) -> bool:
    return stream.peek(2) == HANDSHAKE and stream.peek(RECORD_HEADER_BYTES + 1)[RECORD_HEADER_BYTES:] == CLIENT_HELLO


def server_name(stream: Stream) -> str | None:
    hello = Fields(_peek_message(stream))
    # The type, length, version and random bytes come first, and then the session, the ciphers and the compressions.
    hello.fixed(1 + 3 + 2 + 32)
    for length_bytes in (1, 2, 1):
        hello.sized(length_bytes)
    extensions = Fields(hello.sized(2))
    while extensions.rest:
        kind, content = extensions.fixed(2), Fields(extensions.sized(2))
        if kind == SERVER_NAME:
            # The name follows the length of the list and the type of its only entry.
            content.fixed(2 + 1)
            return printable(content.sized(2).lower(), limits.NAME_LENGTH) or None
    return None


def _peek_message(stream: Stream) -> bytes:
    """Joins the records of the greeting, which a client may split to hide the name."""
    message, place = b"", 0
    while place < limits.HEAD_BYTES and len(message) < 4 + int.from_bytes(message[1:4]):
        start = place + RECORD_HEADER_BYTES
        header = stream.peek(start)[place:]
        if not header.startswith(HANDSHAKE):
            break
        place = min(start + int.from_bytes(header[3:]), limits.HEAD_BYTES)
        message += stream.peek(place)[start:]
    return message
