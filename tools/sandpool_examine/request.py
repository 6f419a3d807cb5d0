"""What is to be examined: the controller's sandpool.json, or image files that a user names."""

import json
from typing import Any, NamedTuple

from .times import SECOND, parse_time

Json = dict[str, Any]


class Stage(NamedTuple):
    """An earlier stage, whose disks are to be examined."""

    name: str
    # Changes from this time on are the sample's.
    since: int
    # What the report repeats about the stage.
    shown: Json
    knows_guest_clock: bool
    work_dir: str | None
    # The SHA-256 of each input, by its name.
    inputs: dict[str, str]
    serials: list[str]
    # The path of each disk that is a file, by its name in the report.
    images: dict[str, str]


class Request(NamedTuple):
    sample: Json | None
    stages: list[Stage]


def read_request(path: str, images: dict[str, str]) -> Request:
    """Reads sandpool.json. `images` has the files that stand in for disks, by their serials."""
    with open(path, encoding="utf-8") as file:
        given = json.load(file)
    if given["version"] != 1:
        raise ValueError(f"it has version {given['version']}, and this examiner knows only 1")
    return Request(given.get("sample"), [_stage(stage, images) for stage in given["stages"]])


def request_for_images(images: list[str], since: int) -> Request:
    stage = Stage(
        name="images",
        since=since,
        shown={"name": "images", "guestTime": since / SECOND},
        knows_guest_clock=True,
        work_dir=None,
        inputs={},
        serials=[],
        images={path: path for path in images},
    )
    return Request(None, [stage])


def _stage(given: Json, images: dict[str, str]) -> Stage:
    guest_time = given.get("guestTime")
    return Stage(
        name=given["name"],
        since=parse_time(given["startTime"]) if guest_time is None else int(guest_time * SECOND),
        shown={key: value for key, value in given.items() if key not in ("serials", "inputs", "workDir")},
        knows_guest_clock=guest_time is not None,
        work_dir=given.get("workDir"),
        inputs={file["name"]: file["sha256"] for file in given.get("inputs", [])},
        serials=[serial for serial in given["serials"] if serial not in images],
        images={serial: images[serial] for serial in given["serials"] if serial in images},
    )
