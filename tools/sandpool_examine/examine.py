"""The steps of an examination, in order."""

from typing import NamedTuple

from . import limits
from .before import Before
from .disks import Partition, await_disk, open_image, open_volume, read_partitions
from .index import Index, boot_checksum, read_index
from .limits import Deadline, Limits
from .own import WorkFolder
from .report import Report, Source
from .request import Request, Stage
from .rules import run_rules
from .saving import save_changes
from .volume import Summary, Volume
from .walk import Walk
from .worker import Unreadable, Worker


class Disk(NamedTuple):
    stage: Stage
    name: str
    path: str

    def name_of(self, partition: Partition) -> str:
        return f"{self.name}/{partition.number}" if partition.number else self.name


class Opened(NamedTuple):
    """A volume that is ready to be walked."""

    stage: Stage
    size: int
    source: Source
    summary: Summary
    image_index: Index | None


def examine(request: Request, bounds: Limits, report: Report) -> None:
    deadline = Deadline(bounds.seconds)
    searching = deadline.share(0.6)
    volumes = [
        volume for disk in _find_disks(request, report, searching) for volume in _open_disk(disk, report, searching)
    ]
    try:
        # Small volumes come first, so that the time that they do not need goes to the large ones.
        for done, volume in enumerate(sorted(volumes, key=lambda volume: volume.size)):
            _walk(volume, report, searching.share(1 / (len(volumes) - done)))
        save_changes(report, bounds, deadline.share(0.6))
    finally:
        for volume in volumes:
            volume.source.worker.stop()
    run_rules(report, request.sample, deadline)


def _find_disks(request: Request, report: Report, deadline: Deadline) -> list[Disk]:
    disks = []
    waiting = Deadline(min(limits.DISK_WAIT_SECONDS, deadline.remaining() / 2))
    for stage in request.stages:
        if not stage.knows_guest_clock:
            why = "the guest's clock was not known, so changes are counted from the stage's start by the controller's"
            report.note(f"the time of the launch in stage {stage.name}", why)
        if not stage.serials and not stage.images:
            report.note(f"the disks of stage {stage.name}", "none was attached")
        disks += [Disk(stage, name, path) for name, path in stage.images.items()]
        for serial in stage.serials:
            if device := await_disk(serial, waiting):
                disks.append(Disk(stage, serial, device))
            else:
                report.note(serial, "no disk with this serial appeared")
    return disks


def _open_disk(disk: Disk, report: Report, deadline: Deadline) -> list[Opened]:
    """Opens the volumes of a disk, and notes every other part of it."""
    worker = Worker(lambda: open_image(disk.path))
    volumes: list[Opened] = []
    try:
        partitions = worker.call(deadline, read_partitions)
        if len(partitions) > limits.PARTITIONS:
            report.note(disk.name, f"only its first {limits.PARTITIONS} partitions were read")
            del partitions[limits.PARTITIONS :]
        for partition in filter(Partition.is_readable, partitions):
            if volume := _open_volume(disk, partition, report, deadline):
                volumes.append(volume)

        index = next((volume.image_index for volume in volumes if volume.image_index), None)
        boot_bytes = index.boot_bytes if index else 0
        for partition in partitions:
            if not partition.is_readable() and partition.offset + partition.size > boot_bytes:
                holds = partition.holds or "of an unknown kind, or corrupt"
                report.note(disk.name_of(partition), f"it is {holds}; only ext2, ext3, ext4 and NTFS can be read")
        if index and worker.call(deadline, boot_checksum, boot_bytes) != index.boot_checksum:
            what = f"the boot sector, partition table and boot partition of {disk.name}"
            report.note(what, "something in them has changed since the image was built")
    except Unreadable as error:
        report.note(disk.name, str(error))
    worker.stop()
    return volumes


def _open_volume(disk: Disk, partition: Partition, report: Report, deadline: Deadline) -> Opened | None:
    source = Source(disk.stage.name, disk.name_of(partition), Worker(lambda: open_volume(disk.path, partition)))
    try:
        summary = source.worker.call(deadline, _summarise)
    except Unreadable as error:
        report.note(source.name, f"its file system cannot be read: {error}")
        source.worker.stop()
        return None
    for doubt in summary.doubts:
        report.note(source.name, doubt)
    index = None
    try:
        if not summary.is_ntfs:
            index = source.worker.call(deadline.share(0.1), read_index, disk.stage.since - summary.tick)
    except Unreadable as error:
        report.note(source.describe("the index of files"), str(error))
    return Opened(disk.stage, partition.size, source, summary, index)


def _summarise(volume: Volume) -> Summary:
    return volume.summary()


def _walk(volume: Opened, report: Report, deadline: Deadline) -> None:
    stage, summary = volume.stage, volume.summary
    work = None
    if stage.work_dir:
        work = WorkFolder(stage.work_dir, stage.inputs, summary.is_ntfs, was_launched=stage.knows_guest_clock)
    before = Before(volume.image_index)
    Walk(volume.source, summary, stage.since - summary.tick, before, work, report).run(deadline)
