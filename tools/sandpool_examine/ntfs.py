"""Reads NTFS."""

import struct
from collections.abc import Iterator
from typing import Any

import pytsk3

from .limits import MIB
from .volume import CLOCK_TICK, Damage, Entry, Summary, decode_name, read_pieces
from .worker import Unreadable, explain

# The types of attributes.
STANDARD_INFORMATION, FILE_NAME, VOLUME_INFORMATION, DATA, INDEX, REPARSE_POINT = 0x10, 0x30, 0x70, 0x80, 0xA0, 0xC0

# The first inodes are the file system's own. So are a few names in one of them, the folder $Extend.
LOG_FILE, VOLUME, ROOT, EXTEND, FIRST_ORDINARY = 2, 3, 5, 11, 16
EXTENSIONS = {b"$Deleted", b"$ObjId", b"$Quota", b"$Reparse", b"$RmMetadata", b"$UsnJrnl"}

# Where the names begin in the reparse points of a junction and of a symbolic link, by their tags.
LINK_NAMES = {0xA0000003: 16, 0xA000000C: 20}

# The Sleuth Kit lists a folder in a time that grows with the square of its size.
LARGEST_INDEX = 32 * MIB

# NTFS counts in steps of 100 ns from 1601.
STEPS_TO_1970 = 116_444_736_000_000_000


class Ntfs:
    def __init__(self, image: Any, offset: int) -> None:
        self._image = image
        self._system = pytsk3.FS_Info(self._image, offset, pytsk3.TSK_FS_TYPE_NTFS)

    def summary(self) -> Summary:
        doubts = []
        try:
            if self._is_marked_dirty() or self._has_open_log():
                doubts.append("it was not cleanly unmounted and its log was not replayed, so changes may be missing")
        except (OSError, IndexError, struct.error) as error:
            doubts.append(f"it is not known whether it was cleanly unmounted: {explain(error)}")
        root = _entries_of(self._system.open_meta(ROOT), "")[0]
        return Summary(root, CLOCK_TICK, doubts, is_ntfs=True)

    def entries(self, folder: int) -> Iterator[Entry | Damage]:
        itself, *own_streams = _entries_of(self._system.open_meta(folder), "")
        if itself.size > LARGEST_INDEX:
            raise Unreadable(f"its list of entries is larger than {LARGEST_INDEX // MIB} MiB")
        # The streams of any other folder are entries of its parent.
        others: list[Entry | Damage] = [*own_streams] if folder == ROOT else []
        for file in self._system.open_dir(inode=folder):
            for entry in self._read_record(file, folder):
                if isinstance(entry, Entry) and entry.kind == "folder":
                    yield entry
                else:
                    others.append(entry)
        yield from others

    def content(self, entry: Entry) -> Iterator[bytes]:
        file = self._system.open_meta(entry.inode)
        if entry.attribute is None:
            raise Unreadable("it has no content")
        for info in (attribute.info for attribute in file):
            if int(info.type) == REPARSE_POINT and entry.kind == "file":
                raise Unreadable("it is a reparse point, whose content only Windows can put together")
            if info.id == entry.attribute and int(info.flags) & pytsk3.TSK_FS_ATTR_ENC:
                raise Unreadable("it is encrypted")
        return read_pieces(file, entry.size, DATA, entry.attribute)

    def _read_record(self, file: Any, folder: int) -> list[Entry] | list[Damage]:
        """Returns the entries for one record of a listing, which has deleted files and the system's own too."""
        record = file.info.name
        is_system = record.meta_addr < FIRST_ORDINARY and record.meta_addr != EXTEND
        is_extension = folder == EXTEND and record.name in EXTENSIONS
        is_virtual = int(record.type) == pytsk3.TSK_FS_NAME_TYPE_VIRT_DIR
        if is_system or is_extension or is_virtual or record.name in (b".", b".."):
            return []
        name = decode_name(record.name)
        if not int(record.flags) & pytsk3.TSK_FS_NAME_FLAG_ALLOC:
            return self._read_deleted(name, record.meta_addr)
        try:
            return _entries_of(file if file.info.meta else self._system.open_meta(record.meta_addr), name)
        except (OSError, Unreadable, struct.error) as error:
            return [Damage(f"its entry {name} cannot be read: {explain(error)}")]

    def _read_deleted(self, name: str, inode: int) -> list[Entry]:
        try:
            file = self._system.open_meta(inode)
            # A listing keeps stale copies of names, whose inodes are still or again in use.
            if int(file.info.meta.flags) & pytsk3.TSK_FS_META_FLAG_ALLOC:
                return []
            return [_entries_of(file, name)[0]._replace(deleted=True)]
        except (OSError, Unreadable, struct.error):
            return []

    def _is_marked_dirty(self) -> bool:
        file = self._system.open_meta(VOLUME)
        ids = [attribute.info.id for attribute in file if int(attribute.info.type) == VOLUME_INFORMATION]
        return bool(file.read_random(0, 12, VOLUME_INFORMATION, ids[0])[10] & 0x1)

    def _has_open_log(self) -> bool:
        """Windows leaves the dirty mark alone while it runs, so only the log shows that it was stopped."""
        page = self._system.open_meta(LOG_FILE).read_random(0, 512)
        if not page.startswith(b"RSTR"):
            return False
        (area,) = struct.unpack_from("<H", page, 0x18)
        client, flags = struct.unpack_from("<HH", page, area + 0x0C)
        is_closed, is_clean = client == 0xFFFF, flags & 0x2
        return not (is_closed or is_clean)


def _entries_of(file: Any, name: str) -> list[Entry]:
    """Returns the entry for a file, and then one for each of its named streams, which share its times."""
    attributes: dict[int, list[Any]] = {}
    for attribute in file:
        attributes.setdefault(int(attribute.info.type), []).append(attribute.info)

    def read(kind: int, length: int) -> list[bytes]:
        return [file.read_random(0, min(length, info.size), kind, info.id) for info in attributes.get(kind, [])]

    # A program can set the standard times. Those beside each name are set only by the file system.
    times = [_times(data, 0) for data in read(STANDARD_INFORMATION, 24)[:1]]
    if not times:
        raise Unreadable("it has no times")
    times += [_times(data, 8) for data in read(FILE_NAME, 32)]
    created, modified, changed = zip(*times)
    meta = file.info.meta
    entry = Entry(name, "file", meta.addr, 0, max(changed + created[1:]), modified[0], max(created[1:] or created))

    streams = []
    for info in attributes.get(DATA, []):
        if info.name:
            stream = f"{name}:{decode_name(info.name)}"
            streams.append(entry._replace(name=stream, kind="stream", size=info.size, attribute=info.id))
        else:
            entry = entry._replace(size=info.size, attribute=info.id)
    if int(meta.type) == pytsk3.TSK_FS_META_TYPE_DIR:
        entry = entry._replace(kind="folder", size=sum(info.size for info in attributes.get(INDEX, [])))
    for point in read(REPARSE_POINT, 16384):
        if target := _link_target(point):
            entry = entry._replace(kind="link", target=target)
    return [entry, *streams]


def _times(data: bytes, offset: int) -> list[int]:
    """Reads the times of creation, modification and change."""
    return [(steps - STEPS_TO_1970) * 100 for steps in struct.unpack_from("<3Q", data, offset)]


def _link_target(point: bytes) -> str | None:
    (tag,) = struct.unpack_from("<I", point)
    if tag not in LINK_NAMES:
        return None
    offset, length = struct.unpack_from("<HH", point, 8)
    return point[LINK_NAMES[tag] + offset :][:length].decode("utf-16-le", "replace").removeprefix("\\??\\")
