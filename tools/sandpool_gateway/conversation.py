"""Tells from a connection's first bytes what it speaks, and answers in kind."""

import ssl

from . import dns, hello, http
from .findings import Destination, Findings
from .stream import Stream
from .tls import Encrypted


def converse(stream: Stream, destination: Destination, context: ssl.SSLContext, findings: Findings) -> None:
    if hello.is_next(stream):
        name = hello.server_name(stream)
        findings.add_understood(destination)
        findings.add("tls", {"serverName": name, "address": destination.address, "port": destination.port})
        stream = Stream(Encrypted(stream, context))
        if request := http.read_request(stream):
            findings.add("http", request.to_json(destination, is_tls=True))
            http.respond(stream, request)
    elif destination.port == dns.PORT and (query := _take_query(stream)):
        findings.add_understood(destination)
        while query:
            findings.add("dns", query.to_json())
            answer = query.answer()
            stream.channel.send(len(answer).to_bytes(2) + answer)
            query = _take_query(stream)
    elif request := http.read_request(stream):
        findings.add_understood(destination)
        findings.add("http", request.to_json(destination, is_tls=False))
        http.respond(stream, request)
    # The guest goes on sending only while it is read, and what it sends belongs in the capture.
    stream.skip_rest()


def _take_query(stream: Stream) -> dns.Query | None:
    end = 2 + int.from_bytes(stream.peek(2))
    # The letters of an HTTP method would pass for a length of 16 KiB or more, which no query has.
    query = dns.parse(stream.peek(end)[2:]) if end < 4096 else None
    if query:
        stream.take(end)
    return query
