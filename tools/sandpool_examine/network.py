"""Takes a gateway's network.json into the report. A sample may have broken into the gateway, so it is checked."""

import json
from types import NoneType

from . import limits
from .report import Report
from .request import Json

FILE = "network.json"
WHAT = "the network"

Fields = dict[str, tuple[type, ...]]
TEXT, NUMBER = (str,), (int,)
REQUIRED: dict[str, Fields] = {
    "dns": {"name": TEXT, "type": TEXT, "count": NUMBER},
    "http": {
        "method": TEXT,
        "host": TEXT,
        "path": TEXT,
        "address": TEXT,
        "port": NUMBER,
        "tls": (bool,),
        "userAgent": (str, NoneType),
        "count": NUMBER,
    },
    "tls": {"serverName": (str, NoneType), "address": TEXT, "port": NUMBER, "count": NUMBER},
    "connections": {"protocol": TEXT, "address": TEXT, "port": (int, NoneType), "count": NUMBER},
}
# A gateway of the operator's own may leave these out.
OPTIONAL: Fields = {"time": TEXT, "answer": (str, NoneType)}
LARGEST = {"port": 65_535, "count": 2**53}


def add_network(report: Report, sample: Json | None) -> None:
    try:
        with open(FILE, "rb") as file:
            content = file.read(limits.NETWORK_BYTES + 1)
        if sample and sample.get("name") == FILE:
            raise ValueError("it has the name of the sample")
        network = _parse(content)
    except FileNotFoundError:
        return
    except (OSError, RecursionError, ValueError) as error:
        report.note(WHAT, f"{FILE} cannot be read: {error}")
        return
    report.set_network(network)
    for sentence in network["incomplete"][: limits.NOTES_OF_A_CAUSE]:
        report.note(WHAT, sentence)


def _parse(content: bytes) -> Json:
    if len(content) > limits.NETWORK_BYTES:
        raise ValueError(f"it has more than {limits.NETWORK_BYTES} bytes")
    given = json.loads(content.decode())
    if not isinstance(given, dict) or given.get("version") != 1:
        raise ValueError("this examiner knows only version 1")
    lists = {name: [_entry(name, entry) for entry in _list(given, name, dict)] for name in REQUIRED}
    return {**lists, "incomplete": _list(given, "incomplete", str)}


def _list(given: Json, name: str, kind: type) -> list[Json]:
    entries = given.get(name)
    if not isinstance(entries, list) or not all(isinstance(entry, kind) for entry in entries):
        raise ValueError(f"`{name}` is missing or malformed")
    return entries


def _entry(name: str, given: Json) -> Json:
    """Keeps only the fields that it can check."""
    fields = REQUIRED[name] | {field: types for field, types in OPTIONAL.items() if field in given}
    for field, types in fields.items():
        value = given.get(field)
        is_in_range = type(value) is not int or 0 <= value <= LARGEST.get(field, 0)
        if field not in given or type(value) not in types or not is_in_range:
            raise ValueError(f"an entry of `{name}` has no valid `{field}`")
    return {field: given[field] for field in fields}
