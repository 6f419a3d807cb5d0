"""The server's side of TLS, over a stream whose greeting has already been looked at."""

import ssl
from contextlib import suppress

from .stream import PIECE_BYTES, Stream


def context_for(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Old samples speak old TLS, and there is no secret here to guard.
    context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
    context.set_ciphers("ALL:@SECLEVEL=0")
    # Nothing is sent unasked after the handshake, since a client that has already closed would reset the connection.
    context.num_tickets = 0
    context.load_cert_chain(certificate)
    return context


class Encrypted:
    """A channel whose first `receive` does the handshake."""

    def __init__(self, outer: Stream, context: ssl.SSLContext) -> None:
        self._outer = outer
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def receive(self) -> bytes:
        while True:
            try:
                return self._session.read(PIECE_BYTES)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError:
                return b""
            finally:
                self._flush()
            if not (piece := self._outer.take_piece()):
                return b""
            self._incoming.write(piece)

    def send(self, data: bytes) -> None:
        with suppress(ssl.SSLError):
            self._session.write(data)
        self._flush()

    def end(self) -> None:
        with suppress(ssl.SSLError):
            self._session.unwrap()
        self._flush()
        self._outer.channel.end()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._outer.channel.send(self._outgoing.read())
