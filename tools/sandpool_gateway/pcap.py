"""The file format of tcpdump."""

import os
import struct

LARGEST_FRAME = 1 << 18
ETHERNET = 1
HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, LARGEST_FRAME, ETHERNET)
# A frame follows its seconds, its microseconds, its length here, and its length on the wire.
RECORD = struct.Struct("<IIII")


class Writer:
    def __init__(self, path: str, bound: int) -> None:
        self._file = open(path, "wb", buffering=1 << 16)  # noqa: SIM115 - It stays open until `close`.
        self._file.write(HEADER)
        self._room = bound - len(HEADER)
        self.flush()

    def add(self, microseconds: int, frame: bytes) -> bool:
        """Returns whether the frame fitted. After one that did not, none does, so that the file has no holes."""
        self._room -= RECORD.size + len(frame)
        if self._room >= 0:
            self._file.write(RECORD.pack(*divmod(microseconds, 1_000_000), len(frame), len(frame)) + frame)
        return self._room >= 0

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def mend(path: str) -> None:
    """Makes a capture readable, however its writer ended, by dropping what follows the last whole frame."""
    with open(path, "a+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if file.read(len(HEADER)) != HEADER:
            file.truncate(0)
            file.write(HEADER)
            return
        end = file.tell()
        while len(record := file.read(RECORD.size)) == RECORD.size:
            length = RECORD.unpack(record)[2]
            if length == 0 or file.tell() + length > size:
                break
            end = file.seek(length, os.SEEK_CUR)
        file.truncate(end)
