"""The two daemons and `stop`, in a work folder. The services are on the loopback, and the frames are made up."""

import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import unittest
from contextlib import chdir
from pathlib import Path
from unittest.mock import Mock

import wire
from sandpool_gateway import daemon, folder, limits, sockets, tls
from sandpool_gateway.capture import Capture
from sandpool_gateway.services import Services
from sandpool_gateway.tap import Frame

HERE = "127.0.0.1"


def run(*command: str) -> subprocess.CompletedProcess:
    return subprocess.run(command, capture_output=True, text=True, check=False)


def gateway(*words: str) -> subprocess.CompletedProcess:
    return run("python3", "-c", "from sandpool_gateway.cli import main; main()", *words)


class Replay:
    """Stands in for a card."""

    def __init__(self, frames: list[bytes], has_dropped: bool) -> None:
        self._frames = (Frame(1_700_000_000_000_000 + n, content, True) for n, content in enumerate(frames))
        self.has_dropped = lambda: has_dropped

    def wait(self, seconds: float) -> None:
        time.sleep(0.01)

    def read(self) -> Frame | None:
        return next(self._frames, None)


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        pem = f"{cls.enterClassContext(tempfile.TemporaryDirectory())}/pem"
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", "-"]
        Path(pem).write_text(run("openssl", "req", "-config", "/dev/null", "-x509", "-subj", "/CN=a", *key).stdout)
        cls.context = tls.context_for(pem)

    def setUp(self):
        self.enterContext(chdir(self.enterContext(tempfile.TemporaryDirectory())))
        self.queries = self.enterContext(sockets.for_queries(HERE, 0))
        self.listener = self.enterContext(sockets.for_connections(HERE, 0))
        self.port = self.listener.getsockname()[1]

    def start(self, frames=(), bound=limits.CAPTURE_BYTES, has_dropped=False, dhcp_exit=None):
        os.mkdir(folder.STATE)
        dhcp = Mock(poll=lambda: dhcp_exit)
        daemon.launch("capture", lambda findings: Capture(Replay(frames, has_dropped), bound, findings))
        daemon.launch("services", lambda findings: Services(self.queries, self.listener, self.context, dhcp, findings))
        for name in ("capture", "services"):
            self.addCleanup(daemon.end, name)
        folder.write(folder.STARTED, folder.this_boot())

    def connect(self) -> socket.socket:
        return self.enterContext(socket.create_connection((HERE, self.port), timeout=20))

    def stop(self, *incomplete: str) -> dict:
        done = gateway("stop")
        network = json.loads(Path("network.json").read_text())
        self.assertEqual(network["incomplete"], list(incomplete))
        printed = "; ".join(incomplete) + "\n" if incomplete else ""
        self.assertEqual((done.returncode, done.stdout + done.stderr), (1 if incomplete else 0, printed))
        return network

    def captured(self) -> list[str]:
        done = run("tcpdump", "-Z", "root", "-nr", "capture.pcap")
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout.splitlines()

    def kill(self, name: str) -> None:
        """Waits for the daemon's first save."""
        end = time.monotonic() + 20
        while not os.path.exists(folder.findings_of(name)):
            self.assertLess(time.monotonic(), end)
            time.sleep(0.01)
        os.kill(int(folder.read(folder.pid_of(name))), signal.SIGKILL)


def fields(entries: list[dict], *names: str) -> list[tuple]:
    return [tuple(entry[name] for name in names) for entry in entries]


class Answers(Case):
    def test_dns_is_answered_and_counted_in_order(self):
        self.start()
        client = self.enterContext(socket.socket(type=socket.SOCK_DGRAM))
        client.settimeout(20)
        client.connect(self.queries.getsockname())
        client.send(b"garbage")
        for name in [b"z.example", b"a.example", b"Z.example"]:
            client.send(wire.query(name))
            address = socket.inet_ntoa(client.recv(512)[-4:])
        found = self.stop()["dns"]
        self.assertEqual(fields(found, "name", "type", "count"), [("z.example", "A", 2), ("a.example", "A", 1)])
        self.assertEqual(found[0]["answer"], address)

    def test_one_port_serves_http_and_tls(self):
        self.start()
        secure = self.enterContext(wire.trusting().wrap_socket(self.connect(), server_hostname="secure.example"))
        for connection, body in [(secure, b"x" * 300_000), (self.connect(), iter([b"in", b"chunks"]))]:
            client = http.client.HTTPConnection("evil.example")
            client.sock = connection
            client.request("POST", "/up", body)
            self.assertIn(b"OK", client.getresponse().read())
        network = self.stop()
        self.assertEqual(fields(network["tls"], "serverName", "address", "port"), [("secure.example", HERE, self.port)])
        self.assertEqual(fields(network["http"], "host", "tls"), [("evil.example", True), ("evil.example", False)])

    def test_what_is_unfinished_at_the_stop_is_listed(self):
        self.start()
        self.connect().sendall(b"GET /last HTTP/1.1\r\nHost: a")
        self.connect().sendall(wire.greeting("last.example"))
        network = self.stop()
        self.assertEqual(
            fields(network["http"], "path") + fields(network["tls"], "serverName"), [("/last",), ("last.example",)]
        )

    def test_connections_are_those_that_were_not_understood(self):
        self.start([wire.udp("203.0.113.7", 123), *(wire.tcp(HERE, self.port, source) for source in (1, 2, 3))])
        for sent in [b"GET / HTTP/1.0\r\n\r\n", b"", b"garbage"]:
            self.connect().sendall(sent)
        found = self.stop()["connections"]
        expected = [("udp", "203.0.113.7", 123, 1), ("tcp", HERE, self.port, 2)]
        self.assertEqual(fields(found, "protocol", "address", "port", "count"), expected)
        self.assertEqual(found[0]["time"], "2023-11-14T22:13:20.000Z")
        self.assertIn("> 203.0.113.7.123", self.captured()[0])
        self.assertEqual(self.stop()["connections"], found)


class Bounds(Case):
    def test_a_cut_capture_is_readable_and_later_connections_are_still_listed(self):
        self.start([wire.tcp("203.0.113.7", port) for port in range(100)], bound=1000)
        self.assertEqual(len(self.stop("the capture was cut at 1000 bytes")["connections"]), 100)
        self.assertEqual((len(self.captured()), os.path.getsize("capture.pcap")), (13, 24 + 13 * 70))

    def test_a_flood_of_one_protocol_hides_nothing_of_another(self):
        self.start([*(wire.udp("203.0.113.7", port) for port in range(3000)), wire.tcp("203.0.113.7", 4444)])
        found = self.stop("the list of UDP destinations was cut at 1000 entries")["connections"]
        self.assertEqual((len(found), found[-1]["port"]), (1001, 4444))

    def test_idle_connections_do_not_shut_out_a_request(self):
        self.start()
        idle = [self.connect() for _ in range(limits.OPEN_CONNECTIONS + 20)]
        last = self.connect()
        last.sendall(b"GET /through HTTP/1.0\r\n\r\n")
        self.assertEqual((last.recv(12), idle[0].recv(1)), (b"HTTP/1.1 200", b""))
        network = self.stop("connections were closed early, because 200 were open")
        self.assertEqual(fields(network["http"], "path"), [("/through",)])

    def test_the_line_is_short_and_tells_of_the_cut_first(self):
        kinds = [wire.tcp, wire.udp, lambda address, _: wire.frame(1, address, b"\x08")]
        frames = [kind(f"198.18.{n >> 8}.{n & 255}", 9) for kind in kinds for n in range(1001)]
        self.start(frames, bound=150_000, has_dropped=True, dhcp_exit=1)
        printed = gateway("stop").stderr
        self.assertRegex(printed, r"\Athe capture was cut at 150000 bytes; .*\.\.\.\n\Z")
        self.assertLess(len(printed), 300)


class Failures(Case):
    def test_a_gateway_that_never_started_has_empty_outputs(self):
        network = self.stop("the gateway was never started")
        self.assertEqual((network["version"], network["connections"], self.captured()), (1, [], []))

    def test_a_dead_capture_keeps_its_whole_frames_and_its_list(self):
        self.start([wire.tcp("203.0.113.7", 4444)])
        self.kill("capture")
        with open("capture.pcap", "ab") as file:
            file.write(b"\1" * 20)
        self.assertEqual(fields(self.stop("the capture died before the stop")["connections"], "port"), [(4444,)])
        self.assertEqual(len(self.captured()), 1)

    def test_after_a_restart_no_process_is_signalled(self):
        self.start()
        folder.write(folder.STARTED, "another boot")
        self.stop("the gateway's VM has restarted, and nothing was recorded after that")
        self.assertEqual(os.waitpid(int(folder.read(folder.pid_of("services"))), os.WNOHANG), (0, 0))

    def test_drops_and_a_dead_dhcp_server_are_told(self):
        self.start(has_dropped=True, dhcp_exit=1)
        self.stop("packets were dropped, because they came faster than they could be captured", "the DHCP server died")

    def test_a_daemon_that_cannot_listen_says_why(self):
        os.mkdir(folder.STATE)
        with self.assertRaisesRegex(daemon.CannotStart, "the services could not start: .*already in use"):
            daemon.launch("services", lambda _: sockets.for_connections(HERE, self.port))
