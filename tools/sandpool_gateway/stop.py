"""Ends the daemons, and writes network.json from what they have saved."""

import time

from . import daemon, folder, pcap
from .capture import CUT
from .findings import Json, Saved, load, write_json


def stop() -> list[str]:
    """Returns the reasons why the outputs are incomplete. It may be repeated, with the same result."""
    boot = folder.read(folder.STARTED)
    is_same_boot = boot == folder.this_boot()
    # The capture ends first, so that the services get to understand every connection that it has counted.
    capture, services = _end("capture", is_same_boot), _end("services", is_same_boot)
    if not capture.is_final:
        pcap.mend(folder.CAPTURE)

    unfinished = [name for name, saved in [("capture", capture), ("services", services)] if not saved.is_final]
    if boot is None:
        deaths = ["the gateway was never started"]
    elif unfinished and not is_same_boot:
        deaths = ["the gateway's VM has restarted, and nothing was recorded after that"]
    else:
        deaths = [f"the {name} died before the stop" for name in unfinished]
    # The printed line is shortened from its end, and must always tell of a cut capture.
    incomplete = sorted(deaths + capture.notes + services.notes, key=lambda reason: not reason.startswith(CUT))

    lists = {name: services.lists[name] for name in ("dns", "http", "tls")}
    lists["connections"] = _other_connections(capture, services)
    shown = {name: _in_order(entries) for name, entries in lists.items()}
    write_json(folder.NETWORK, {"version": 1, **shown, "incomplete": incomplete})
    return incomplete


def _end(name: str, is_same_boot: bool) -> Saved:
    saved = load(folder.findings_of(name))
    # In these two cases the daemon is gone, and another process may have its number.
    if saved.is_final or not is_same_boot:
        return saved
    daemon.end(name)
    return load(folder.findings_of(name))


def _other_connections(capture: Saved, services: Saved) -> list[Json]:
    def destination(entry: Json) -> tuple[object, ...]:
        return entry["protocol"], entry["address"], entry["port"]

    answered = services.lists["understood tcp"] + services.lists["understood udp"]
    understood = {destination(entry): entry["count"] for entry in answered}
    return [
        entry | {"count": others}
        for entry in capture.lists["tcp"] + capture.lists["udp"] + capture.lists["icmp"]
        if (others := entry["count"] - understood.get(destination(entry), 0)) > 0
    ]


def _in_order(entries: list[Json]) -> list[Json]:
    return [entry | {"time": _format(entry["time"])} for entry in sorted(entries, key=lambda entry: entry["time"])]


def _format(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{int(seconds % 1 * 1000):03}Z"
