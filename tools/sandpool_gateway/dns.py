"""Reads DNS queries, and has an answer for every name."""

import socket
import struct
import zlib
from typing import NamedTuple

from . import limits
from .findings import Json
from .text import printable, shorten

PORT = 53
HEADER_BYTES = 12
A, INTERNET = 1, 1
TYPES = {A: "A", 2: "NS", 5: "CNAME", 6: "SOA", 10: "NULL", 12: "PTR", 15: "MX", 16: "TXT", 28: "AAAA", 33: "SRV"}
TYPES |= {64: "SVCB", 65: "HTTPS", 252: "AXFR", 255: "ANY"}
RESPONSE, OPCODE, AUTHORITATIVE, WANTS_RECURSION, HAS_RECURSION = 0x8000, 0x7800, 0x0400, 0x0100, 0x0080
# An answer names its subject by pointing back to the question.
SAME_NAME = 0xC000 | HEADER_BYTES
LIFETIME_SECONDS = 300


class Query(NamedTuple):
    name: str
    type: int
    # This is None for a query that gets an empty answer.
    address: str | None
    # The header and the first question are here as they came, since a client may check the case of the letters.
    raw: bytes

    def to_json(self) -> Json:
        return {"name": self.name, "type": TYPES.get(self.type, f"TYPE{self.type}"), "answer": self.address}

    def answer(self) -> bytes:
        identity, flags = struct.unpack_from("!HH", self.raw)
        flags = RESPONSE | AUTHORITATIVE | HAS_RECURSION | flags & WANTS_RECURSION
        message = struct.pack("!6H", identity, flags, 1, bool(self.address), 0, 0) + self.raw[HEADER_BYTES:]
        if self.address:
            message += struct.pack("!HHHIH", SAME_NAME, A, INTERNET, LIFETIME_SECONDS, 4)
            message += socket.inet_aton(self.address)
        return message


def parse(message: bytes) -> Query | None:
    try:
        flags, questions = struct.unpack_from("!HH", message, 2)
        labels, end = _labels(message)
        kind, network = struct.unpack_from("!HH", message, end)
    except (IndexError, ValueError, struct.error):
        return None
    if flags & (RESPONSE | OPCODE) or questions == 0:
        return None
    name = ".".join(printable(label.lower(), limits.NAME_LENGTH).replace(".", r"\x2e") for label in labels) or "."
    address = _address_for(name) if (kind, network) == (A, INTERNET) else None
    return Query(shorten(name, limits.NAME_LENGTH), kind, address, message[: end + 4])


def _labels(message: bytes) -> tuple[list[bytes], int]:
    """Returns the parts of the first name, and where it ends. Nothing precedes it for a pointer to refer to."""
    labels, place = [], HEADER_BYTES
    while length := message[place]:
        labels.append(message[place + 1 : place + 1 + length])
        place += 1 + length
        if length > 63 or place - HEADER_BYTES >= 255:
            raise ValueError("this is no name")
    return labels, place + 1


def _address_for(name: str) -> str:
    """Picks an address in 198.18.0.0/15, which no real host has, so that a connection shows which name it was for."""
    number = zlib.crc32(name.encode())
    return f"198.{18 + (number >> 31)}.{number >> 16 & 0xFF}.{1 + (number & 0xFFFF) % 254}"
