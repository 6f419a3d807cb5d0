"""The index that the tools image carries of itself.

ext4 forgets the name of a deleted file, so only a list from before can tell what is gone. The index's first line has
the length and the CRC-32 of all that precedes the root on the disk. Each other line is a path, after a
letter for its kind.
"""

import zlib
from typing import Any, NamedTuple

from .limits import MIB
from .volume import Entry, Kind, Volume
from .worker import Unreadable

PATH = ["usr", "lib", "sandpool", "index"]
LARGEST = MIB
KINDS: dict[str, Kind] = {"f": "file", "d": "folder", "l": "link"}


class Index(NamedTuple):
    # Every file of the image was created at this time. A file that was added to a template later is not in the index.
    created: int | None
    boot_bytes: int
    boot_checksum: int
    kinds: dict[str, Kind]


def read_index(volume: Volume, since: int) -> Index | None:
    """Returns the volume's index, unless it has none or the sample may have written it."""
    file = _find(volume)
    if file is None or file.kind != "file" or file.changed >= since or file.size > LARGEST:
        return None
    try:
        first, *lines = b"".join(volume.content(file)).decode().splitlines()
        length, checksum = first.split()
        return Index(file.created, int(length), int(checksum, 16), {line[2:]: KINDS[line[0]] for line in lines})
    except (LookupError, ValueError):
        raise Unreadable("the image's index of its own files is corrupt") from None


def boot_checksum(image: Any, length: int) -> int:
    checksum = 0
    for offset in range(0, length, MIB):
        checksum = zlib.crc32(image.read(offset, min(MIB, length - offset)), checksum)
    return checksum


def _find(volume: Volume) -> Entry | None:
    found = volume.summary().root
    for name in PATH:
        entries = volume.entries(found.inode) if found.kind == "folder" else []
        entry = next((entry for entry in entries if isinstance(entry, Entry) and entry.name == name), None)
        if entry is None:
            return None
        found = entry
    return found
