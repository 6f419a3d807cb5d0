"""What every kind of file system offers. A volume exists only inside a worker."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Protocol

from .limits import MIB
from .worker import Unreadable

Kind = Literal["file", "folder", "link", "stream", "other"]

# Kernels stamp files from a clock that moves in ticks, so a stamp can be this many nanoseconds early.
CLOCK_TICK = 20_000_000


class Entry(NamedTuple):
    """One name in a folder."""

    name: str
    kind: Kind
    inode: int
    size: int
    # The latest of the times that the file system keeps for itself.
    changed: int
    modified: int
    created: int | None
    target: str | None = None
    # The id of the NTFS attribute that holds the content.
    attribute: int | None = None
    deleted: bool = False


class Damage(NamedTuple):
    """A part of a folder that could not be read."""

    why: str


class Summary(NamedTuple):
    root: Entry
    # How many nanoseconds early a time on this volume can be.
    tick: int
    # The reasons for which the volume may not show all that happened.
    doubts: list[str]
    is_ntfs: bool


class Volume(Protocol):
    def summary(self) -> Summary: ...

    def entries(self, folder: int) -> Iterator[Entry | Damage]:
        """Yields a folder's entries. Its folders come first, so that a flood of files beside them cannot hide them."""

    def content(self, entry: Entry) -> Iterator[bytes]: ...


def decode_name(name: bytes) -> str:
    """Makes text of a name. No two names give the same text, and none can pass for a path."""
    return decode_path(name).replace("/", r"\x2f")


def decode_path(path: bytes) -> str:
    return path.replace(b"\\", rb"\x5c").decode("utf-8", "backslashreplace")


def read_pieces(file: Any, size: int, *attribute: int) -> Iterator[bytes]:
    """Yields the content of one of The Sleuth Kit's files, or of the attribute that has the given type and id."""
    for offset in range(0, size, MIB):
        length = min(MIB, size - offset)
        piece = file.read_random(offset, length, *attribute)
        if len(piece) != length:
            raise Unreadable("its content is shorter than its size")
        yield piece
