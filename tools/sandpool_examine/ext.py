"""Reads ext2, ext3 and ext4."""

import struct
from collections.abc import Iterator
from typing import Any

import pytsk3

from .journal import Journal, ReplayedImage
from .times import SECOND
from .volume import CLOCK_TICK, Damage, Entry, Kind, Summary, decode_name, decode_path, read_pieces
from .worker import Unreadable, explain

KINDS: dict[int, Kind] = {
    pytsk3.TSK_FS_META_TYPE_REG: "file",
    pytsk3.TSK_FS_META_TYPE_DIR: "folder",
    pytsk3.TSK_FS_META_TYPE_LNK: "link",
}

# The state of the file system, and its incompatible features.
UNMOUNTED, HAS_ERRORS = 0x1, 0x2
NEEDS_RECOVERY, ENCRYPTS = 0x4, 0x10000

# A folder's record has an inode, its own length, the length of the name that follows, and a type.
RECORD = struct.Struct("<IHBB")
FOLDER_TYPE = 2
# A name, its inode, and whether it is known to be a folder.
Record = tuple[bytes, int, bool]


class Ext:
    def __init__(self, image: Any, offset: int) -> None:
        self._image = image
        self._doubts: list[str] = []
        self._tick = CLOCK_TICK
        superblock = self._image.read(offset + 1024, 1024)
        (state,) = struct.unpack_from("<H", superblock, 0x3A)
        inode_size, features = struct.unpack_from("<H6xI", superblock, 0x58)
        # The Sleuth Kit reads the times of creation and the nanoseconds of a large inode only in ext4.
        self._type = pytsk3.TSK_FS_TYPE_EXT4 if inode_size > 128 else pytsk3.TSK_FS_TYPE_EXT_DETECT
        self._system = pytsk3.FS_Info(image, offset, self._type)
        if features & NEEDS_RECOVERY:
            self._replay(offset, journal_inode=struct.unpack_from("<I", superblock, 0xE0)[0])
        elif not state & UNMOUNTED:
            self._doubts.append("it was not unmounted and has no journal, so recent changes may be missing")
        if state & HAS_ERRORS:
            self._doubts.append("the guest found errors in its file system")
        if features & ENCRYPTS:
            self._doubts.append("it may have encrypted folders, whose names and content are given as they are stored")
        if inode_size <= 128:
            self._tick += SECOND
            self._doubts.append(
                "it keeps no creation times, so new files are listed as changed, and new folders not at all"
            )

    def _replay(self, offset: int, journal_inode: int) -> None:
        try:
            view = ReplayedImage(self._image, offset, Journal(self._system, journal_inode))
            self._system = pytsk3.FS_Info(view, offset, self._type)
        except (OSError, struct.error, Unreadable) as error:
            self._doubts.append(f"its journal was not replayed, so recent changes may be missing: {explain(error)}")
        else:
            self._doubts.append(
                "it was neither frozen nor unmounted; its journal was replayed, but the last writes may be missing"
            )

    def summary(self) -> Summary:
        return Summary(self._entry("", self._system.info.root_inum), self._tick, self._doubts, is_ntfs=False)

    def entries(self, folder: int) -> Iterator[Entry | Damage]:
        for record in self._folders_first(self._system.open_meta(folder)):
            if isinstance(record, Damage):
                yield record
                continue
            name, inode = decode_name(record[0]), record[1]
            try:
                yield self._entry(name, inode)
            except (OSError, Unreadable) as error:
                yield Damage(f"its entry {name} cannot be read: {explain(error)}")

    def content(self, entry: Entry) -> Iterator[bytes]:
        return read_pieces(self._system.open_meta(entry.inode), entry.size)

    def _folders_first(self, folder: Any) -> Iterator[Record | Damage]:
        # Each folder inside adds a link, so the count of links usually ends the first pass early. It is 1 if unknown.
        expected, found = folder.info.meta.nlink - 2, set()
        if expected != 0:
            for record in self._records(folder):
                if not isinstance(record, Damage) and record[2]:
                    found.add(record)
                    yield record
                    if len(found) == expected:
                        break
        yield from (record for record in self._records(folder) if record not in found)

    def _records(self, folder: Any) -> Iterator[Record | Damage]:
        """Yields the records of a folder.

        The Sleuth Kit's own listing takes a time that grows with the square of a folder's size, and cannot be cut
        short. So it is used only for a folder that is small enough to be kept in its inode.
        """
        size, block_size = folder.info.meta.size, self._system.info.block_size
        if size == 0:
            yield Damage("its list of entries is gone")
        elif size < block_size:
            for name in (file.info.name for file in folder.as_directory()):
                if int(name.flags) & pytsk3.TSK_FS_NAME_FLAG_ALLOC and name.name not in (b".", b".."):
                    yield name.name, name.meta_addr, False
        else:
            for piece in read_pieces(folder, size):
                for start in range(0, len(piece), block_size):
                    yield from _records_in(piece[start : start + block_size])

    def _entry(self, name: str, inode: int) -> Entry:
        file = self._system.open_meta(inode)
        meta = file.info.meta
        if meta.nlink == 0:
            raise Unreadable("its inode is not in use")
        kind = KINDS.get(int(meta.type), "other")
        return Entry(
            name,
            kind,
            inode,
            meta.size,
            changed=meta.ctime * SECOND + meta.ctime_nano,
            modified=meta.mtime * SECOND + meta.mtime_nano,
            created=meta.crtime * SECOND + meta.crtime_nano or None,
            target=decode_path(_link_target(file)) if kind == "link" else None,
        )


def _link_target(file: Any) -> bytes:
    # The Sleuth Kit's own field is right only for a target that is short enough to be kept in the inode.
    meta = file.info.meta
    return bytes(meta.link or b"" if meta.size < 60 else file.read_random(0, min(meta.size, 4096)))


def _records_in(block: bytes) -> Iterator[Record | Damage]:
    offset = 0
    while offset + RECORD.size <= len(block):
        inode, length, name_length, file_type = RECORD.unpack_from(block, offset)
        if length < RECORD.size + name_length or offset + length > len(block):
            yield Damage("a part of its list of entries is corrupt")
            return
        name = block[offset + RECORD.size : offset + RECORD.size + name_length]
        if inode and name not in (b".", b".."):
            yield name, inode, file_type == FOLDER_TYPE
        offset += length
