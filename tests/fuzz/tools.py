"""What must be true of the gateway's and the examiner's parsers, whatever they are given. Run it with scripts/fuzz."""

import json
import os
import re
import signal
import struct
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["sandpool_examine", "sandpool_gateway"]):
    from sandpool_examine.examine import examine
    from sandpool_examine.limits import Limits
    from sandpool_examine.network import add_network
    from sandpool_examine.report import Report
    from sandpool_examine.request import request_for_images
    from sandpool_gateway import dns, hello, http, pcap
    from sandpool_gateway.attempts import Attempts

import test_network
import wire
from case import LAUNCH
from ext_image import ExtImage, unfrozen
from ntfs_image import NtfsImage
from test_parsers import PRINTABLE, request, stream

# A disk's input is a list of these: which of its used pieces to change, where in that, and the new byte.
PATCH = struct.Struct("<HBB")
PIECE = 16


def traffic():
    def target(sent):
        query, reached = dns.parse(sent), Attempts().find(sent)
        found = [query and query.to_json(), reached and reached._asdict(), request(sent)]
        texts = [value for fields in filter(None, found) for value in fields.values()]
        texts.append(hello.server_name(stream(sent)))
        assert all(re.match(PRINTABLE, str(text)) and len(str(text)) <= 512 for text in texts), texts
        assert not query or len(query.answer()) <= 512
        if asked := http.read_request(arriving := stream(sent)):
            arriving.channel.send = arriving.channel.end = lambda *_: None
            http.respond(arriving, asked)
        Path("capture").write_bytes(pcap.HEADER + sent)
        pcap.mend("capture")
        assert (pcap.HEADER + sent).startswith(Path("capture").read_bytes())

    post = b"POST /a HTTP/1.1\r\nHost: a.example\r\nUser-Agent: b\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nc\r\n0\r\n\r\n"
    frames = [wire.tcp("203.0.113.7", 80), wire.udp("203.0.113.7", 53), pcap.RECORD.pack(0, 0, 1, 1) + b"x"]
    return target, [wire.query(b"a.example"), wire.greeting("a.example"), post, *frames]


def written(report):
    """Returns a report as its readers get it, which must have numbers that they can hold."""
    report.write("report.json")
    read = json.loads(Path("report.json").read_bytes().decode(), parse_constant=lambda word: sys.exit(word))
    assert all(0 <= (file["bytes"] or 0) < 2**64 for file in read["files"]), read
    return read


def network():
    def target(content):
        Path("network.json").write_bytes(content)
        report = Report(request_for_images([], 0))
        add_network(report, None)
        read = written(report)
        assert read["network"] or read["notExamined"], "a file that was not read is not named"

    visit = {"method": "GET", "host": "a", "path": "/", "address": "b", "port": 80, "tls": True, "userAgent": None}
    return target, [test_network.given(http=[visit | {"count": 1}]).encode()]


def spoiling(disk, since, is_used):
    """Returns a target that changes bytes of a disk's used pieces, and examines it as the command line does."""
    # A worker that hangs is ended by its alarm, so it must not inherit libFuzzer's handler.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGALRM, signal.SIG_DFL))
    whole = disk.read_bytes()
    pieces = [at for at in range(0, len(whole), PIECE) if is_used(whole, at)]
    asked, file = request_for_images([str(disk)], int(since * 10**9)), os.open(disk, os.O_RDWR)

    def target(patches):
        patches = PATCH.iter_unpack(patches[: min(len(patches) // PATCH.size, 32) * PATCH.size])
        changes = {pieces[piece % len(pieces)] + place % PIECE: byte for piece, place, byte in patches}
        for at, byte in changes.items():
            os.pwrite(file, bytes([byte]), at)
        os.makedirs("changed", exist_ok=True)
        report = Report(asked)
        examine(asked, Limits(seconds=5, file_bytes=1 << 20), report)
        read = written(report)
        assert changes or read["counts"]["created"], read
        for at in changes:
            os.pwrite(file, whole[at : at + 1], at)
        for saved in os.scandir("changed"):
            os.remove(saved)

    return target, [b"", bytes(range(64))]


def ext():
    image = ExtImage(Path("disk").absolute(), size="8M", options="-b 4096 -N 32")
    image.launch()
    image.mkdir("/new")
    image.symlink("/new/link", "/" + "long" * 20)
    image.write("/new/file", b"file")
    return spoiling(unfrozen(image, b"dropped"), LAUNCH, lambda whole, at: whole[at : at + PIECE].strip(b"\0\xff"))


def ntfs():
    image = NtfsImage(Path("disk").absolute())
    since = image.launch()
    image.mkdir("/new")
    for name in ["short", "long", "deleted"]:
        image.write(f"/new/{name}", bytes(5000 if name == "long" else 5))
    image.overwrite("/new/short", b"hidden", stream="stream")
    image.junction("/junction", "C:\\new")
    image.delete("/new/deleted")

    def is_used(whole, at):
        is_record = at < 512 or whole.startswith(b"FILE", at & ~1023) or whole.startswith(b"INDX", at & ~4095)
        return is_record and any(whole[at : at + PIECE])

    return spoiling(image.finish(), since, is_used)


if __name__ == "__main__":
    target, seeds = {"traffic": traffic, "network": network, "ext": ext, "ntfs": ntfs}[sys.argv.pop(1)]()
    for number, seed in enumerate(seeds):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
