"""The daemon that answers the guest."""

import select
import socket
import ssl
import subprocess
import time
from contextlib import suppress

from . import dns, limits, sockets
from .conversation import converse
from .crowd import Crowd
from .findings import Destination, Findings
from .stream import Plain, Stream

# This is the size of the kernel's in_pktinfo, which ends with the address that a datagram was sent to.
ROUTE_BYTES = 12


class Services:
    def __init__(
        self,
        queries: socket.socket,
        listener: socket.socket,
        context: ssl.SSLContext,
        dhcp: "subprocess.Popen[bytes]",
        findings: Findings,
    ) -> None:
        self._queries = queries
        self._listener = listener
        self._context = context
        self._dhcp = dhcp
        self._findings = findings
        self._crowd = Crowd(self._serve, findings)

    def step(self, seconds: float) -> bool:
        ready, _, _ = select.select([self._queries, self._listener], [], [], seconds)
        # What was ready may be gone, and an answer may have nowhere to go, if the guest has forged its address.
        if self._queries in ready:
            with suppress(OSError):
                self._answer_query()
        if self._listener in ready:
            with suppress(OSError):
                self._crowd.admit(self._listener.accept()[0])
        return bool(ready)

    def finish(self) -> None:
        end = time.monotonic() + limits.FINISH_SECONDS
        while (is_busy := self.step(0)) and time.monotonic() < end:
            pass
        if not self._crowd.dismiss(limits.FINISH_SECONDS) or is_busy:
            self._findings.note("some queries or requests were still unread at the stop")
        if sockets.has_dropped(self._queries):
            self._findings.note("DNS queries were dropped, because they came faster than they could be answered")
        if self._dhcp.poll() is not None:
            self._findings.note("the DHCP server died")
        self._dhcp.kill()
        self._dhcp.wait()

    def _answer_query(self) -> None:
        message, [(level, kind, route)], _, client = self._queries.recvmsg(4096, socket.CMSG_SPACE(ROUTE_BYTES))
        if query := dns.parse(message):
            server = Destination("udp", socket.inet_ntoa(route[-4:]), self._queries.getsockname()[1])
            self._findings.add_understood(server)
            self._findings.add("dns", query.to_json())
            # With the route handed back, the answer comes from whichever address the guest asked.
            self._queries.sendmsg([query.answer()], [(level, kind, route)], 0, client)

    def _serve(self, connection: socket.socket) -> None:
        # The kernel has diverted the connection without rewriting it, so its near end is what the guest asked for.
        destination = Destination("tcp", *connection.getsockname())
        converse(Stream(Plain(connection)), destination, self._context, self._findings)
