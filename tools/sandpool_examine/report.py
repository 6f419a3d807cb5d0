"""The findings, and report.json. docs/report.md describes its schema."""

import json
import os
from collections import Counter
from typing import Literal, NamedTuple

from . import limits
from .request import Json, Request
from .times import format_time
from .volume import Entry, Volume
from .worker import Worker

Verb = Literal["created", "changed", "deleted"]


class Source(NamedTuple):
    """The volume that a change was found on."""

    stage: str
    name: str
    worker: Worker[Volume]

    def describe(self, what: str) -> str:
        return f"{what} on {self.name}"


class Change:
    __slots__ = ("crowd", "entry", "input_hash", "own", "path", "saved", "sha256", "source", "verb")

    def __init__(self, source: Source, path: str, verb: Verb, entry: Entry) -> None:
        self.source = source
        self.path = path
        self.verb = verb
        self.entry = entry
        self.own = False
        # The SHA-256 of the input that was put at this path.
        self.input_hash: str | None = None
        # How many changes were found with this one. Where not all fit, those in the smallest crowds come first.
        self.crowd = 1
        self.sha256: str | None = None
        self.saved = False

    def has_content(self) -> bool:
        return self.verb != "deleted" and self.entry.kind in ("file", "stream")

    def to_json(self) -> Json:
        exists = self.verb != "deleted"
        return {
            "stage": self.source.stage,
            "volume": self.source.name,
            "path": self.path,
            "change": self.verb,
            "kind": self.entry.kind,
            "bytes": self.entry.size if self.has_content() else None,
            "sha256": self.sha256,
            "saved": self.saved,
            "changeTime": format_time(self.entry.changed) if exists else None,
            "modifyTime": format_time(self.entry.modified) if exists else None,
            "target": self.entry.target,
            "own": self.own,
        }


class Report:
    def __init__(self, request: Request) -> None:
        stages = [stage.shown for stage in request.stages]
        self._head: Json = {"version": 1, "sample": request.sample, "stages": stages, "network": None}
        self.changes: list[Change] = []
        self._listed: list[Change] | None = None
        self._matches: list[Json] = []
        self._match_bytes = 0
        # A dictionary keeps the order, and holds each note once.
        self._notes: dict[tuple[str, str], None] = {}
        self._notes_by_cause: Counter[str] = Counter()

    def note(self, what: str, why: str) -> None:
        """Records that something was not examined. One cause cannot take the room of all the others."""
        what, why = _shorten(what), _shorten(why)
        if (what, why) in self._notes:
            return
        self._notes_by_cause[why] += 1
        if self._notes_by_cause[why] > limits.NOTES_OF_A_CAUSE:
            what = "more than is named here"
        if len(self._notes) >= limits.NOTES - 1:
            what, why = "more than is named here", f"a report has at most {limits.NOTES} of these notes"
        self._notes[what, why] = None

    def set_network(self, network: Json) -> None:
        self._head["network"] = network

    def add_match(self, rule: str, path: str) -> None:
        match = {"rule": rule, "path": path}
        self._match_bytes += len(_encode(match)) + 1
        if self._match_bytes <= limits.MATCH_BYTES:
            self._matches.append(match)
        else:
            self.note("further YARA matches", "the report has no room for them")

    def listed(self) -> list[Change]:
        """Returns the changes that the report has room for. The first call settles which those are."""
        if self._listed is None:
            self._listed = []
            room = limits.LISTED_BYTES - len(_encode(self._head))
            for change in sorted(self.changes, key=lambda change: change.crowd)[: limits.LISTED_FILES]:
                # The hash is yet to come.
                room -= len(_encode(change.to_json())) + 64
                if room < 0:
                    break
                self._listed.append(change)
            if left_out := len(self.changes) - len(self._listed):
                self.note(f"{left_out} changes", "they are counted, but the report has no room to list them")
        return self._listed

    def counts(self) -> dict[str, int]:
        found: Counter[str] = Counter(change.verb for change in self.changes if not change.own)
        return {verb: found[verb] for verb in ("created", "changed", "deleted")}

    def write(self, path: str) -> None:
        files = sorted(self.listed(), key=lambda change: (change.source.stage, change.source.name, change.path))
        body = {
            "counts": self.counts(),
            "files": [change.to_json() for change in files],
            "yara": self._matches,
            "notExamined": [{"what": what, "why": why} for what, why in self._notes],
        }
        with open(f"{path}.part", "wb") as file:
            file.write(_encode(self._head | body) + b"\n")
        os.replace(f"{path}.part", path)


def _encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "replace")


def _shorten(text: str) -> str:
    half = limits.NOTE_LENGTH // 2
    return text if len(text) <= limits.NOTE_LENGTH else f"{text[: half - 1]}…{text[-half:]}"
