"""Turns this VM into a gateway. The addresses and the port are also in the files of /etc/gateway."""

import os
import socket
import subprocess
import time

from . import daemon, dns, folder, limits, sockets, tls
from .capture import Capture
from .daemon import CannotStart
from .findings import Findings
from .services import Services
from .tap import Tap

SETTINGS = "/etc/gateway"
CARD = "eth0"
ADDRESS = "192.168.77.1"
DIVERTED_PORT = 1
DHCP_PORT = 67
DHCP_SECONDS = 30


def start(capture_bytes: int) -> None:
    if not os.path.isdir(SETTINGS):
        raise CannotStart("it runs only in a VM of the tools image")
    if os.path.exists(folder.STARTED):
        raise CannotStart("it has already been started in this folder")
    if not os.path.exists(f"/sys/class/net/{CARD}"):
        raise CannotStart("this VM has no virtio network card")
    if os.geteuid() != 0:
        raise CannotStart("it needs root")
    _prepare_network()
    os.makedirs(folder.STATE, exist_ok=True)
    daemon.launch("capture", lambda findings: _capture(capture_bytes, findings))
    try:
        daemon.launch("services", _services)
    except CannotStart:
        daemon.end("capture")
        raise
    folder.write(folder.STARTED, folder.this_boot())
    os.sync()


def _prepare_network() -> None:
    done = subprocess.run(["/bin/sh", f"{SETTINGS}/prepare-network"], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise CannotStart(f"the network could not be prepared: {' '.join(done.stderr.split())}")


def _capture(bound: int, findings: Findings) -> Capture:
    # A frame that waits too long is lost, while a connection that waits is only slow.
    os.nice(-5)
    return Capture(Tap(CARD), bound, findings)


def _services(findings: Findings) -> Services:
    queries = sockets.for_queries("0.0.0.0", dns.PORT)
    queries.setsockopt(socket.SOL_SOCKET, sockets.SO_RCVBUFFORCE, limits.WAITING_QUERY_BYTES)
    listener = sockets.for_connections(ADDRESS, DIVERTED_PORT)
    listener.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    context = tls.context_for(f"{SETTINGS}/certificate.pem")
    return Services(queries, listener, context, _start_dhcp(), findings)


def _start_dhcp() -> "subprocess.Popen[bytes]":
    # By default the server would spend two seconds asking whether an address is taken. It prints a line for every
    # request, with which a flood could fill the disk.
    command = ["/bin/udhcpd", "-f", "-a", "1", f"{SETTINGS}/udhcpd.conf"]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    end = time.monotonic() + DHCP_SECONDS
    while f":{DHCP_PORT:04X} " not in (folder.read("/proc/net/udp") or ""):
        if server.poll() is not None or time.monotonic() > end:
            server.kill()
            raise CannotStart("the DHCP server does not listen")
        time.sleep(0.02)
    return server
