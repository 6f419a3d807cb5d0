"""Reads an HTTP request, and gives the same page to all."""

import re
from typing import NamedTuple

from . import limits
from .findings import Destination, Json
from .stream import Stream
from .text import printable

# A line that breaks off in its path is still a request, since a long path must not be a way to go unlisted.
REQUEST_LINE = re.compile(rb"([A-Z][A-Z_-]{2,19}) (?:([^\r\n]+) HTTP/[0-9]\.[0-9]\r?(?:\n|\Z)|(/[^\r\n]*)\Z)")
END_OF_HEAD = re.compile(rb"\n\r?\n")
LAST_CHUNK = b"\n0\r\n\r\n"
PAGE = b"<html><body>OK</body></html>\n"
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: %d\r\nConnection: close\r\n\r\n" % len(PAGE)


class Request(NamedTuple):
    method: bytes
    path: bytes
    headers: dict[bytes, bytes]

    def to_json(self, destination: Destination, is_tls: bool) -> Json:
        agent = self.headers.get(b"user-agent")
        return {
            "method": self.method.decode(),
            "host": printable(self.headers.get(b"host", b""), limits.NAME_LENGTH) or destination.address,
            "path": printable(self.path, limits.PATH_LENGTH),
            "address": destination.address,
            "port": destination.port,
            "tls": is_tls,
            "userAgent": None if agent is None else printable(agent, limits.NAME_LENGTH),
        }


def read_request(stream: Stream) -> Request | None:
    while not (end := END_OF_HEAD.search(stream.unread)) and len(stream.unread) < limits.HEAD_BYTES and stream.fetch():
        pass
    head = stream.take(min(end.end() if end else len(stream.unread), limits.HEAD_BYTES))
    if not (line := REQUEST_LINE.match(head)):
        return None
    fields = (field.partition(b":") for field in head[line.end() :].splitlines())
    return Request(line[1], line[2] or line[3], {name.lower(): value.strip() for name, _, value in fields})


def respond(stream: Stream, request: Request) -> None:
    """Waits for the body first, because a client that is answered early may keep it out of the capture."""
    if request.headers.get(b"expect", b"").lower() == b"100-continue":
        stream.channel.send(b"HTTP/1.1 100 Continue\r\n\r\n")
    length = request.headers.get(b"content-length", b"")[:20]
    if b"chunked" in request.headers.get(b"transfer-encoding", b"").lower():
        _skip_chunks(stream)
    elif length.isdigit():
        stream.skip(int(length))
    stream.channel.send(HEAD if request.method == b"HEAD" else HEAD + PAGE)
    stream.channel.end()


def _skip_chunks(stream: Stream) -> None:
    tail = b"\n"
    while tail != LAST_CHUNK and (piece := stream.take_piece()):
        tail = (tail + piece)[-len(LAST_CHUNK) :]
