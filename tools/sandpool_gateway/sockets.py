"""Opens the gateway's sockets, with the options of Linux that Python has no names for."""

import socket
import struct

from . import limits

ETH_P_ALL = 3
IP_PKTINFO = 8
SOL_PACKET, PACKET_AUXDATA = 263, 8
SO_TIMESTAMP, SO_RCVBUFFORCE, SO_MEMINFO = 29, 33, 55


def for_frames(card: str) -> socket.socket:
    # With no protocol the socket gets nothing until it is bound, and so nothing from another card.
    frames = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    frames.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, limits.WAITING_FRAME_BYTES)
    frames.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
    frames.setsockopt(SOL_PACKET, PACKET_AUXDATA, 1)
    frames.bind((card, ETH_P_ALL))
    frames.setblocking(False)
    return frames


def for_queries(address: str, port: int) -> socket.socket:
    queries = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    queries.setsockopt(socket.SOL_IP, IP_PKTINFO, 1)
    queries.bind((address, port))
    queries.setblocking(False)
    return queries


def for_connections(address: str, port: int) -> socket.socket:
    listener = socket.socket()
    # Connections inherit this size, so that all of them together cannot fill the memory.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * limits.KIB)
    listener.bind((address, port))
    listener.listen(limits.WAITING_CONNECTIONS)
    listener.setblocking(False)
    return listener


def has_dropped(receiver: socket.socket) -> bool:
    """Returns whether the kernel has thrown away anything that was meant for a socket."""
    *_, drops = struct.unpack("9I", receiver.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, 36))
    return bool(drops)
