"""Tells sandpool's own files from the sample's.

Only the names that the scripts in src/guest/scripts make are own. Anything else in their folder is the sample's.
"""

import re

from .limits import MIB
from .volume import Entry

STATE = r"/\.sandpool/[0-9a-f]{32}"
FOLDERS = re.compile(rf"(/\.sandpool(/copies(/[0-9]+)?)?|{STATE}(/copying|/disc)?)?")
# These hold what a command printed, or a copy of an output, and can have any size.
LARGE_FILES = re.compile(rf"/\.sandpool/(printed|copies/[0-9]+/(whole|second))|{STATE}/(stdout|stderr)")
PIECES = re.compile(r"/\.sandpool/copies/[0-9]+/[0-9]+")
SMALL_FILES = re.compile(
    rf"""{STATE}/(
        inputs | copied | copying/(log|code)
        | (new|part|runner)\.[0-9]+ | ticket\.[0-9a-f-]{{32,36}}
        | payload | stdin | ended | code
        | before | after | fault | command | start\.ps1 | answer | exit
    )""",
    re.VERBOSE,
)


class WorkFolder:
    """A stage's work folder, as it would be named on one volume."""

    def __init__(self, work_dir: str, inputs: dict[str, str], is_ntfs: bool, was_launched: bool) -> None:
        self._is_ntfs = is_ntfs
        on_volume = re.sub(r"^[A-Za-z]:", "", work_dir).replace("\\", "/")
        self.path = "".join(f"/{name}" for name in on_volume.split("/") if name)
        self._inputs = inputs
        # A stage that ended before its launch may never have had its inputs copied.
        self.copied_inputs = list(inputs) if was_launched else []

    def is_at(self, path: str) -> bool:
        return self._inside(path) == ""

    def input_hash(self, path: str) -> str | None:
        """Returns the SHA-256 of the input that was put at a path."""
        inside = self._inside(path)
        return self._inputs.get(inside[1:]) if inside else None

    def owns(self, path: str, entry: Entry) -> bool:
        inside = self._inside(path)
        if inside is None:
            return False
        if entry.kind == "folder":
            return bool(FOLDERS.fullmatch(inside))
        if entry.kind != "file":
            return False
        is_small = entry.size <= MIB and (SMALL_FILES.fullmatch(inside) or PIECES.fullmatch(inside))
        return bool(is_small or LARGE_FILES.fullmatch(inside))

    def _inside(self, path: str) -> str | None:
        start, rest = path[: len(self.path)], path[len(self.path) :]
        is_same = start.lower() == self.path.lower() if self._is_ntfs else start == self.path
        return rest if is_same and rest[:1] in ("", "/") else None
