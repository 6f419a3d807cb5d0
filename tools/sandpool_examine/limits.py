"""The bounds on an examination. docs/report.md lists them, and the report says whenever one is reached."""

import time
from typing import NamedTuple

MIB = 1 << 20

DISK_WAIT_SECONDS = 30
# A worker that takes longer over one folder or file counts as hung.
STEP_SECONDS = 30
FOLDER_SECONDS = 10
WORKER_BYTES = 4096 * MIB

PARTITIONS = 32
DEPTH = 64
PATH_LENGTH = 1024
FOLDER_ENTRIES = 100_000
FOLDER_CHANGES = 1_000
# A tree is a new folder with all that is below it.
TREE_CHANGES = 5_000
VOLUME_CHANGES = 20_000

# A larger file in the place of an input is taken to have changed, and is not hashed.
INPUT_BYTES = 1024 * MIB
SAVED_FILES = 2_000
# A flood is a crowd of FOLDER_CHANGES or more. Its files are mostly alike, and to save them all is slow.
SAVED_FROM_FLOODS = 100
LISTED_FILES = 10_000
NOTES = 200
NOTES_OF_A_CAUSE = 20
NOTE_LENGTH = 300
# The notes take at most 0.7 MiB, so that the whole report stays under 8 MiB.
LISTED_BYTES = 6 * MIB
MATCH_BYTES = 1 * MIB
# The network takes its room from that of the listed files.
NETWORK_BYTES = 4 * MIB


class Limits(NamedTuple):
    """The bounds that options can change. By default all saved files fit in an output of 64 MiB."""

    seconds: float = 240
    file_bytes: int = 32 * MIB
    saved_bytes: int = 56 * MIB


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def has_passed(self) -> bool:
        return self.remaining() == 0

    def share(self, fraction: float) -> "Deadline":
        """Returns an earlier deadline, so that a slow step leaves time for those after it."""
        return Deadline(self.remaining() * fraction)
