"""Reads every frame that a network card sends or receives."""

import select
import socket
import struct
from typing import NamedTuple

from . import pcap, sockets

TIME = struct.Struct("ll")
# This is the kernel's tpacket_auxdata, of which the status, the tag and the tag's type are needed.
DETAILS = struct.Struct("I12xHH")
HAS_TAG = 1 << 4
EXTRA_BYTES = socket.CMSG_SPACE(TIME.size) + socket.CMSG_SPACE(DETAILS.size)


class Frame(NamedTuple):
    microseconds: int
    content: bytes
    is_incoming: bool


class Tap:
    def __init__(self, card: str) -> None:
        self._socket = sockets.for_frames(card)
        self._buffer = memoryview(bytearray(pcap.LARGEST_FRAME))

    def wait(self, seconds: float) -> None:
        select.select([self._socket], [], [], seconds)

    def read(self) -> Frame | None:
        try:
            length, extras, _, (_, _, direction, *_) = self._socket.recvmsg_into([self._buffer], EXTRA_BYTES)
        except BlockingIOError:
            return None
        (_, _, time), (_, _, details) = extras
        seconds, microseconds = TIME.unpack(time)
        status, tag, tag_type = DETAILS.unpack(details)
        content = bytes(self._buffer[:length])
        if status & HAS_TAG:
            # The kernel has taken the 802.1Q tag out, and the capture should show what was on the wire.
            content = content[:12] + struct.pack("!HH", tag_type, tag) + content[12:]
        return Frame(seconds * 1_000_000 + microseconds, content, direction != socket.PACKET_OUTGOING)

    def has_dropped(self) -> bool:
        return sockets.has_dropped(self._socket)
