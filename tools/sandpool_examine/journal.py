"""Replays the journal of ext3 or ext4 in memory. The Sleuth Kit cannot, and the disk is read-only.

A guest that was not frozen has its latest changes to folders and inodes only in the journal. That is a ring of
transactions. Each has descriptors, which name the blocks whose copies follow them, and counts once it has a commit.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytsk3

from .worker import Unreadable

MAGIC = b"\xc0\x3b\x39\x98"
HEADER = struct.Struct(">4sII")
DESCRIPTOR, COMMIT, REVOCATION = 1, 2, 5

# The journal's features.
WIDE_NUMBERS, CHECKSUMS_2, CHECKSUMS_3, FAST_COMMITS = 0x2, 0x8, 0x10, 0x20
# The flags of a descriptor's tag.
ESCAPED, SAME_UUID, LAST_TAG = 0x1, 0x2, 0x8


class Copy(NamedTuple):
    position: int
    # The block began with the journal's magic number, which the copy has as zeros.
    escaped: bool


class Journal:
    def __init__(self, system: Any, inode: int) -> None:
        # The Sleuth Kit frees a file system that Python no longer refers to, even if it has open files.
        self._system = system
        self._file = system.open_meta(inode)
        self.block_size: int = system.info.block_size
        superblock = self._block(0)
        size, self._end, self._first, self._sequence, self._start = struct.unpack_from(">5I", superblock, HEADER.size)
        (self._features,) = struct.unpack_from(">I", superblock, 0x28)
        if not superblock.startswith(MAGIC) or size != self.block_size:
            raise Unreadable("the journal is corrupt")
        if self._features & FAST_COMMITS:
            self._end -= struct.unpack_from(">I", superblock, 0x54)[0] or 256

    def committed(self) -> dict[int, Copy]:
        """Returns the latest committed copy of each of the file system's blocks."""
        copies: dict[int, Copy] = {}
        written: dict[int, Copy] = {}
        revoked: list[int] = []
        sequence, positions = self._sequence, self._ring()
        for position in positions:
            block = self._block(position)
            magic, kind, its_sequence = HEADER.unpack_from(block)
            if magic != MAGIC or its_sequence != sequence:
                break
            if kind == DESCRIPTOR:
                for (number, flags), place in zip(self._tags(block), positions):
                    written[number] = Copy(place, bool(flags & ESCAPED))
            elif kind == REVOCATION:
                revoked += self._revoked(block)
            elif kind == COMMIT:
                copies |= written
                for number in revoked:
                    copies.pop(number, None)
                written, revoked, sequence = {}, [], (sequence + 1) % 2**32
        return copies

    def read(self, copy: Copy) -> bytes:
        block = self._block(copy.position)
        return MAGIC + block[len(MAGIC) :] if copy.escaped else block

    def _block(self, position: int) -> bytes:
        return bytes(self._file.read_random(position * self.block_size, self.block_size))

    def _ring(self) -> Iterator[int]:
        # An empty journal starts at 0.
        if self._start:
            yield from range(self._start, self._end)
            yield from range(self._first, self._start)

    def _tags(self, block: bytes) -> Iterator[tuple[int, int]]:
        """Yields the number and the flags of each block that a descriptor names."""
        wide = self._features & WIDE_NUMBERS
        if self._features & CHECKSUMS_3:
            size = 16
        else:
            size = 8 + (4 if wide else 0) + (2 if self._features & CHECKSUMS_2 else 0)
        offset, end = HEADER.size, len(block) - (4 if self._features & (CHECKSUMS_2 | CHECKSUMS_3) else 0)
        while offset + size <= end:
            low, flags = struct.unpack_from(">I2xH", block, offset)
            high = struct.unpack_from(">I", block, offset + 8)[0] if wide else 0
            yield high << 32 | low, flags
            if flags & LAST_TAG:
                return
            offset += size if flags & SAME_UUID else size + 16

    def _revoked(self, block: bytes) -> list[int]:
        """Returns the blocks whose earlier copies are void, since they may hold a file's content by now."""
        (end,) = struct.unpack_from(">I", block, HEADER.size)
        form = ">Q" if self._features & WIDE_NUMBERS else ">I"
        return [number for (number,) in struct.iter_unpack(form, block[HEADER.size + 4 : end])]


class ReplayedImage(pytsk3.Img_Info):  # type: ignore[misc]
    """A disk as it would be once the journal of the file system at `offset` had been replayed."""

    def __init__(self, image: Any, offset: int, journal: Journal) -> None:
        self._image = image
        self._offset = offset
        self._block_size = journal.block_size
        self._journal = journal
        self._copies = journal.committed()
        super().__init__(url="", type=pytsk3.TSK_IMG_TYPE_EXTERNAL)

    def get_size(self) -> int:
        return int(self._image.get_size())

    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(self._image.read(offset, size))
        first, skipped = divmod(offset - self._offset, self._block_size)
        for number, start in enumerate(range(-skipped, len(data), self._block_size), first):
            if copy := self._copies.get(number):
                left, right = max(start, 0), min(start + self._block_size, len(data))
                data[left:right] = self._journal.read(copy)[left - start : right - start]
        return bytes(data)
