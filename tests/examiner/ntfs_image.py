"""Makes NTFS images with the library of ntfs-3g, which needs neither root nor FUSE."""

import ctypes
import stat
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from posixpath import basename, dirname

from case import MIB, run

DATA = 0x80
library = ctypes.CDLL(str(next(Path(sys.prefix).glob("lib/*/libntfs-3g.so.*"))), use_errno=True)


def _open(function: str, *arguments: object) -> ctypes.c_void_p:
    getattr(library, function).restype = ctypes.c_void_p
    pointer = getattr(library, function)(*arguments)
    assert pointer, (function, ctypes.get_errno())
    return ctypes.c_void_p(pointer)


def _do(function: str, *arguments: object) -> None:
    assert getattr(library, function)(*arguments) >= 0, (function, ctypes.get_errno())


def _wide(name: str) -> tuple[bytes, int]:
    encoded = name.encode("utf-16-le")
    return encoded, len(encoded) // 2


class NtfsImage:
    """A mounted image. Its files get the real time, so `launch` lets the clock move on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("wb") as file:
            file.truncate(16 * MIB)
        run("mkntfs", "--quiet", "--fast", "--force", path)
        self._volume = _open("ntfs_mount", bytes(path), ctypes.c_ulong(0))

    def launch(self) -> float:
        time.sleep(0.05)
        return time.time()

    def finish(self) -> Path:
        _do("ntfs_umount", self._volume, 0)
        return self._path

    def mkdir(self, *paths: str) -> None:
        for path in paths:
            self._create(path, stat.S_IFDIR)

    def write(self, path: str, content: bytes) -> None:
        self._create(path, stat.S_IFREG)
        self.overwrite(path, content)

    def overwrite(self, path: str, content: bytes, stream: str = "") -> None:
        with self._inode(path) as inode:
            name = _wide(stream) if stream else (ctypes.c_void_p(_unnamed()), 0)
            if stream:
                _do("ntfs_attr_add", inode, DATA, *name, None, ctypes.c_int64(0))
            attribute = _open("ntfs_attr_open", inode, DATA, *name)
            _do("ntfs_attr_pwrite", attribute, ctypes.c_int64(0), ctypes.c_int64(len(content)), content)
            library.ntfs_attr_close(attribute)
            library.ntfs_inode_update_times(inode, 0x6)

    def junction(self, path: str, target: str) -> None:
        self.mkdir(path)
        name = f"\\??\\{target}".encode("utf-16-le")
        body = struct.pack("<4H", 0, len(name), len(name) + 2, 0) + name + bytes(4)
        point = struct.pack("<IHH", 0xA0000003, len(body), 0) + body
        with self._inode(path) as inode:
            _do("ntfs_set_ntfs_reparse_data", inode, point, ctypes.c_size_t(len(point)), 0)

    def delete(self, path: str) -> None:
        inode, folder = self._find(path), self._find(dirname(path))
        _do("ntfs_delete", self._volume, path.encode(), inode, folder, *_wide(basename(path)))

    def mark_dirty(self) -> None:
        _do("ntfs_volume_write_flags", self._volume, 0x1)

    def _create(self, path: str, kind: int) -> None:
        folder = self._find(dirname(path))
        inode = _open("ntfs_create", folder, 0, *_wide(basename(path)), kind)
        library.ntfs_inode_update_times(folder, 0x6)
        _do("ntfs_inode_close", folder)
        _do("ntfs_inode_close", inode)

    def _find(self, path: str) -> ctypes.c_void_p:
        return _open("ntfs_pathname_to_inode", self._volume, None, path.encode())

    @contextmanager
    def _inode(self, path: str) -> Iterator[ctypes.c_void_p]:
        inode = self._find(path)
        yield inode
        _do("ntfs_inode_close", inode)


def _unnamed() -> int:
    return ctypes.addressof(ctypes.c_uint16.in_dll(library, "AT_UNNAMED"))


def backdate(image: Path, name: str, seconds: int) -> None:
    """Sets all four standard times of a file, as a program on Windows can, and leaves those beside its name alone."""
    data = bytearray(image.read_bytes())
    places = range(0, len(data), 1024)
    (record,) = (at for at in places if data.startswith(b"FILE", at) and _wide(name)[0] in data[at : at + 300])
    attribute = record + struct.unpack_from("<H", data, record + 0x14)[0]
    struct.pack_into("<4Q", data, attribute + 0x18, *[(seconds + 11_644_473_600) * 10**7] * 4)
    image.write_bytes(data)


def leave_log_open(image: Path) -> None:
    """Writes the start of the log as a running Windows has it: with a client, and not marked clean."""
    data = bytearray(image.read_bytes())
    # A new log is all ones.
    log = next(at for at in range(0, len(data), 4096) if data.startswith(b"\xff" * 65536, at))
    data[log : log + 512] = (b"RSTR" + struct.pack("<20xH", 0x30)).ljust(512, b"\0")
    image.write_bytes(data)
