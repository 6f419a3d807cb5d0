"""What a guest might send."""

import random
import socket
import ssl
import struct
from contextlib import suppress


def query(name: bytes, kind: int = 1) -> bytes:
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b"."))
    return struct.pack("!6H", 0x1234, 0x0100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


def trusting() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def greeting(name: str | None) -> bytes:
    sent = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        trusting().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def frame(protocol: int, address: str, payload: bytes, fragment: int = 0) -> bytes:
    header = struct.pack("!BxHxxHBBxx", 0x45, 20 + len(payload), fragment, 64, protocol)
    return b"\2" * 12 + b"\x08\x00" + header + socket.inet_aton("192.168.77.96") + socket.inet_aton(address) + payload


def tcp(address: str, port: int, source: int = 40_000, flags: int = 0x02) -> bytes:
    return frame(6, address, struct.pack("!HHIIBBH4x", source, port, 1, 0, 0x50, flags, 1024))


def udp(address: str, port: int, source: int = 40_000) -> bytes:
    return frame(17, address, struct.pack("!4H", source, port, 8, 0))


def spoilt(message: bytes):
    """Yields every beginning of a message, and copies of it with a few bytes changed."""
    yield from (message[:length] for length in range(len(message)))
    chance = random.Random(1)
    for _ in range(1000):
        copy = bytearray(message)
        for _ in range(3):
            copy[chance.randrange(len(copy))] = chance.choice([0, 0xFF, 0xC0, chance.randrange(256)])
        yield bytes(copy)
