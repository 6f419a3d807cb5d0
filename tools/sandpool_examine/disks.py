"""Finds disks, and the partitions on them."""

import os
import time
from typing import Any, NamedTuple

import pytsk3

from .ext import Ext
from .limits import Deadline
from .ntfs import Ntfs
from .volume import Volume

NTFS, EXT = "NTFS", "ext"

# How to tell what a partition holds: an offset, the bytes there, and a name. Those that are least certain come last.
SIGNATURES = [
    (3, b"NTFS    ", NTFS),
    (3, b"-FVE-FS-", "encrypted with BitLocker"),
    (0, b"LUKS\xba\xbe", "encrypted with LUKS"),
    (512, b"LABELONE", "part of an LVM volume group"),
    (0, b"XFSB", "XFS"),
    (0x10040, b"_BHRfS_M", "Btrfs"),
    (4086, b"SWAPSPACE2", "swap space"),
    (3, b"EXFAT   ", "exFAT"),
    (54, b"FAT1", "FAT"),
    (82, b"FAT32", "FAT"),
    (1080, b"\x53\xef", EXT),
]
SIGNATURE_BYTES = max(offset + len(mark) for offset, mark, _ in SIGNATURES)


class Partition(NamedTuple):
    # Partitions count from 1, in their order on the disk. A disk with no table is its own partition 0.
    number: int
    offset: int
    size: int
    holds: str | None

    def is_readable(self) -> bool:
        return self.holds in (NTFS, EXT)


def await_disk(serial: str, deadline: Deadline) -> str | None:
    """Returns the device that has a serial. It may have been plugged in only moments ago."""
    while True:
        for name in os.listdir("/sys/block"):
            if _serial_of(name) == serial and _can_open(f"/dev/{name}"):
                return f"/dev/{name}"
        if deadline.has_passed():
            return None
        time.sleep(0.05)


def open_image(path: str) -> Any:
    # The type is given, since a sample could make a disk look like a container that names other files.
    return pytsk3.Img_Info(path, pytsk3.TSK_IMG_TYPE_RAW)


def read_partitions(image: Any) -> list[Partition]:
    whole = Partition(0, 0, image.get_size(), _identify(image, 0))
    # The first sector of NTFS can pass for a partition table.
    if whole.holds == NTFS:
        return [whole]
    try:
        table = pytsk3.Volume_Info(image)
    except OSError:
        return [whole]
    sector = table.info.block_size
    parts = (part for part in table if int(part.flags) & pytsk3.TSK_VS_PART_FLAG_ALLOC)
    used = [(part.start * sector, part.len * sector) for part in parts]
    found = [Partition(number, offset, size, _identify(image, offset)) for number, (offset, size) in enumerate(used, 1)]
    return found or [whole]


def open_volume(path: str, partition: Partition) -> Volume:
    return (Ntfs if partition.holds == NTFS else Ext)(open_image(path), partition.offset)


def _identify(image: Any, offset: int) -> str | None:
    try:
        start = image.read(offset, SIGNATURE_BYTES)
    except OSError:
        return None
    return next((name for place, mark, name in SIGNATURES if start.startswith(mark, place)), None)


def _serial_of(name: str) -> str | None:
    try:
        with open(f"/sys/block/{name}/serial", encoding="ascii", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return None


def _can_open(device: str) -> bool:
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError:
        return False
    return True
