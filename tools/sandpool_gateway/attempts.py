"""Finds in a guest's frames its attempts to reach something, whether or not they were answered."""

import socket

from .findings import Destination

IPV4 = b"\x08\x00"
TAGS = (b"\x81\x00", b"\x88\xa8")
ICMP, TCP, UDP = 1, 6, 17
SYN, ACK = 0x02, 0x10
UNREACHABLE = 3
DHCP_PORTS = b"\x00\x44\x00\x43"
REMEMBERED_SYNS = 4_096


class Attempts:
    def __init__(self) -> None:
        self._syns: set[bytes] = set()

    def find(self, frame: bytes) -> Destination | None:
        """Returns where a frame goes, if it opens a TCP connection or has a UDP or ICMP message."""
        packet = _ipv4_packet(frame)
        if packet is None:
            return None
        protocol, address, start = packet[9], packet[16:20], (packet[0] & 0x0F) * 4
        header = packet[start : start + 20]
        port = int.from_bytes(header[2:4])
        if protocol == TCP and len(header) == 20 and header[13] & (SYN | ACK) == SYN:
            return Destination("tcp", socket.inet_ntoa(address), port) if self._is_new(address + header[:8]) else None
        # DHCP and the refusal of a late answer are the guest's replies to the gateway, and no doing of a sample's.
        if protocol == UDP and len(header) >= 8 and not header.startswith(DHCP_PORTS):
            return Destination("udp", socket.inet_ntoa(address), port)
        if protocol == ICMP and header and header[0] != UNREACHABLE:
            return Destination("icmp", socket.inet_ntoa(address), None)
        return None

    def _is_new(self, syn: bytes) -> bool:
        """A SYN that is sent again has the same address, ports and sequence number, and is not a second connection."""
        if syn in self._syns:
            return False
        if len(self._syns) >= REMEMBERED_SYNS:
            self._syns.clear()
        self._syns.add(syn)
        return True


def _ipv4_packet(frame: bytes) -> bytes | None:
    """Returns the beginning of a frame's packet, unless that is a later fragment, which has no ports."""
    start = 18 if frame[12:14] in TAGS else 14
    packet = frame[start : start + 80]
    if frame[start - 2 : start] != IPV4 or len(packet) < 20 or not 0x45 <= packet[0] <= 0x4F:
        return None
    return None if int.from_bytes(packet[6:8]) & 0x1FFF else packet
