"""What a daemon has seen, in bounded lists."""

import json
import os
import threading
import time
from typing import Any, NamedTuple

from . import limits

Json = dict[str, Any]

# Each has a bound of its own, so that a flood of one kind hides nothing of another.
LISTS = {
    "dns": "DNS queries",
    "http": "HTTP requests",
    "tls": "TLS connections",
    "tcp": "TCP destinations",
    "udp": "UDP destinations",
    "icmp": "ICMP destinations",
    "understood tcp": "answered TCP destinations",
    "understood udp": "DNS servers",
}


class Destination(NamedTuple):
    protocol: str
    address: str
    port: int | None


class Saved(NamedTuple):
    lists: dict[str, list[Json]]
    notes: list[str]
    # The daemon saved this as its last act, so nothing is missing from it.
    is_final: bool


class Findings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lists: dict[str, dict[tuple[object, ...], Json]] = {name: {} for name in LISTS}
        # A dictionary keeps the order, and holds each note once.
        self._notes: dict[str, None] = {}
        self.has_news = False

    def add(self, to: str, fields: Json, seen: float | None = None) -> None:
        entries, key = self._lists[to], tuple(fields.values())
        with self._lock:
            self.has_news = True
            if key in entries:
                entries[key]["count"] += 1
            elif len(entries) < limits.ENTRIES:
                entries[key] = fields | {"count": 1, "time": time.time() if seen is None else seen}
            else:
                self._notes[f"the list of {LISTS[to]} was cut at {limits.ENTRIES} entries"] = None

    def add_understood(self, destination: Destination) -> None:
        """Counts a connection or a datagram that is in the list of DNS, HTTP or TLS."""
        self.add(f"understood {destination.protocol}", destination._asdict())

    def note(self, sentence: str) -> None:
        """Records that something is missing. No sentence may quote the guest, since they are not bounded."""
        with self._lock:
            self.has_news = True
            self._notes[sentence] = None

    def copy(self, is_final: bool = False) -> Saved:
        with self._lock:
            lists = {name: [dict(entry) for entry in entries.values()] for name, entries in self._lists.items()}
            return Saved(lists, list(self._notes), is_final)

    def save(self, path: str, is_final: bool = False) -> None:
        self.has_news = False
        write_json(path, self.copy(is_final)._asdict())


def load(path: str) -> Saved:
    """Returns what a daemon last saved, which is nothing if it never did or a crash of the VM spoilt the file."""
    try:
        with open(path, encoding="ascii") as file:
            return Saved(**json.load(file))
    except (FileNotFoundError, ValueError):
        return Findings().copy()


def write_json(path: str, value: Json) -> None:
    with open(f"{path}.part", "w", encoding="ascii") as file:
        file.write(json.dumps(value, separators=(",", ":")) + "\n")
    os.replace(f"{path}.part", path)
