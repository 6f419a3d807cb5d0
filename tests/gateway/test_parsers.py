"""What is read from a guest's bytes."""

import unittest

import wire
from sandpool_gateway import dns, hello, http
from sandpool_gateway.attempts import Attempts
from sandpool_gateway.findings import Destination
from sandpool_gateway.stream import Stream

PRINTABLE = r"\A[ -~]*\Z"


class Pieces:
    def __init__(self, data: bytes, size: int) -> None:
        self.rest, self.size = data, size

    def receive(self) -> bytes:
        piece, self.rest = self.rest[: self.size], self.rest[self.size :]
        return piece


def stream(data: bytes, size: int = 1024) -> Stream:
    return Stream(Pieces(data, size))


def request(data: bytes, size: int = 1024) -> dict | None:
    found = http.read_request(stream(data, size))
    return found and found.to_json(Destination("tcp", "203.0.113.7", 80), is_tls=False)


class Dns(unittest.TestCase):
    def test_the_answer_repeats_the_question_and_the_case_of_a_name_does_not_matter(self):
        asked = wire.query(b"EviL.example")
        found = dns.parse(asked)
        self.assertEqual(found.to_json(), dns.parse(wire.query(b"evil.example")).to_json())
        self.assertRegex(found.address, r"^198\.1[89]\.")
        header = bytes.fromhex("1234 8580 0001 0001 0000 0000")
        record = bytes.fromhex("c00c 0001 0001 0000012c 0004") + bytes(map(int, found.address.split(".")))
        self.assertEqual(found.answer(), header + asked[12:] + record)

    def test_other_types_get_an_empty_answer(self):
        for kind, name in [(28, "AAAA"), (999, "TYPE999")]:
            found = dns.parse(wire.query(b"a.example", kind))
            self.assertEqual(found.to_json(), {"name": "a.example", "type": name, "answer": None})
            self.assertEqual(found.answer()[2:8], bytes.fromhex("8580 0001 0000"))

    def test_answers_loops_and_overlong_names_are_not_queries(self):
        asked = wire.query(b"a.example")
        overlong = wire.query(b".".join([b"a" * 63] * 4))
        for message in [dns.parse(asked).answer(), asked[:12] + b"\xc0\x0c\0\1\0\1", overlong]:
            self.assertIsNone(dns.parse(message))

    def test_spoilt_queries_give_printable_names_or_nothing(self):
        self.assertEqual(dns.parse(wire.query(b"\x1b\\\xff.b")).name, r"\x1b\x5c\xff.b")
        for found in filter(None, map(dns.parse, wire.spoilt(wire.query(b"www.evil.example")))):
            self.assertRegex(found.name, PRINTABLE)
            self.assertLessEqual(len(found.answer()), 512)


class Http(unittest.TestCase):
    WHOLE = b"POST /a?b HTTP/1.1\r\nHOST: evil.example\r\nUser-Agent:  x\x1b \r\n\r\nHost: body"

    def test_a_request_may_come_byte_by_byte(self):
        expected = {"method": "POST", "host": "evil.example", "path": "/a?b", "userAgent": r"x\x1b"}
        expected |= {"address": "203.0.113.7", "port": 80, "tls": False}
        self.assertEqual([request(self.WHOLE, 1), request(self.WHOLE)], [expected, expected])

    def test_the_address_stands_in_for_a_missing_host(self):
        found = request(b"GET / HTTP/1.0\n\n")
        self.assertEqual((found["host"], found["userAgent"]), ("203.0.113.7", None))

    def test_of_an_endless_path_only_the_beginning_is_read(self):
        endless = stream(b"GET /" + b"a" * 1_000_000)
        found = http.read_request(endless).to_json(Destination("tcp", "203.0.113.7", 80), is_tls=False)
        self.assertEqual(found["path"], "/" + "a" * 508 + "...")
        self.assertGreater(len(endless.channel.rest), 980_000)

    def test_other_protocols_are_not_requests(self):
        for data in [b"", b"NICK bot\r\n\r\n", b"SSH-2.0-x\r\n", b"EHLO a\r\n", bytes(range(256))]:
            self.assertIsNone(request(data))

    def test_spoilt_requests_give_printable_fields_or_nothing(self):
        for found in filter(None, map(request, wire.spoilt(self.WHOLE))):
            self.assertRegex("".join(map(str, found.values())), PRINTABLE)


class Tls(unittest.TestCase):
    def test_the_name_is_found_and_the_greeting_is_left_for_openssl(self):
        for name in ["secure.example", None]:
            sent = wire.greeting(name)
            arriving = stream(sent, 1)
            self.assertEqual((hello.is_next(arriving), hello.server_name(arriving)), (True, name))
            self.assertEqual(arriving.unread, sent)

    def test_a_greeting_may_be_split_into_records(self):
        split = b"".join(b"\x16\x03\x01\0\1" + bytes([byte]) for byte in wire.greeting("secure.example")[5:])
        self.assertEqual(hello.server_name(stream(split)), "secure.example")

    def test_endless_empty_records_are_given_up_on(self):
        endless = stream(b"\x16\x03\x01\0\0" * 100_000)
        self.assertIsNone(hello.server_name(endless))
        self.assertLess(len(endless.unread), 20_000)

    def test_spoilt_greetings_give_printable_names_or_nothing(self):
        for sent in wire.spoilt(wire.greeting("secure.example")):
            self.assertRegex(hello.server_name(stream(sent)) or "", PRINTABLE)


class Frames(unittest.TestCase):
    def test_a_connection_counts_once(self):
        attempts, syn = Attempts(), wire.tcp("203.0.113.7", 4444)
        frames = [syn, syn, wire.tcp("203.0.113.7", 4444, 2, flags=0x10), wire.tcp("203.0.113.7", 4444, 3)]
        reached = ("tcp", "203.0.113.7", 4444)
        self.assertEqual(list(map(attempts.find, frames)), [reached, None, None, reached])

    def test_udp_and_icmp_count_with_a_tag_too(self):
        plain = wire.udp("203.0.113.7", 123)
        frames = [plain, plain[:12] + b"\x81\0\0\7" + plain[12:], wire.frame(1, "203.0.113.7", b"\x08" + bytes(7))]
        expected = [("udp", "203.0.113.7", 123)] * 2 + [("icmp", "203.0.113.7", None)]
        self.assertEqual(list(map(Attempts().find, frames)), expected)

    def test_dhcp_refusals_and_later_fragments_do_not_count(self):
        frames = [
            wire.udp("255.255.255.255", 67, source=68),
            wire.frame(1, "192.168.77.1", b"\3" + bytes(7)),
            wire.frame(17, "203.0.113.7", bytes(8), fragment=185),
        ]
        self.assertEqual(list(map(Attempts().find, frames)), [None] * 3)

    def test_spoilt_frames_give_an_address_or_nothing(self):
        for found in filter(None, map(Attempts().find, wire.spoilt(wire.tcp("203.0.113.7", 4444)))):
            self.assertRegex(found.address, r"^\d+(\.\d+){3}$")
