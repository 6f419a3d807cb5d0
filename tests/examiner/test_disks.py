"""Partitions, the things that they hold, and the command line."""

import subprocess
import zlib

from case import MIB, Case, Result, partitioned, run
from ext_image import ExtImage


def marked(offset, mark):
    return (bytes(offset) + mark).ljust(MIB, b"\0")


class Disks(Case):
    def volume(self, **launch):
        image = ExtImage(self.folder / "volume")
        image.launch(**launch)
        image.write("/dropped", b"payload")
        return image.finish()

    def test_every_partition_is_read_or_named(self):
        others = [marked(512, b"LABELONE"), marked(0, b"LUKS\xba\xbe"), marked(3, b"-FVE-FS-"), marked(0, b"")]
        broken = marked(1080, b"\x53\xef")
        result = self.examine(partitioned(self.folder / "disk", [*others, broken, self.volume().read_bytes()], "gpt"))
        self.assertEqual((result.files["/dropped"]["volume"], result.content("/dropped")), ("disk/6", b"payload"))
        for number, words in enumerate(["LVM", "LUKS", "BitLocker", "unknown", "file system cannot be read"], 1):
            self.assertIn(words, result.why(f"disk/{number}"))

    def test_the_boot_partition_of_the_tools_image_is_named_only_if_it_has_changed(self):
        boot = marked(54, b"FAT16")
        start = partitioned(self.folder / "disk", [boot, bytes(16 * MIB)]).read_bytes()[: 2 * MIB]
        volume = self.volume(boot=f"{len(start)} {zlib.crc32(start):x}").read_bytes()
        (self.folder / "disk").write_bytes(start + volume)
        self.assertEqual(self.examine(self.folder / "disk").notes, [])
        for place in (0, MIB + 5000):
            (self.folder / "disk").write_bytes(start[:place] + b"!" + start[place + 1 :] + volume)
            why = self.examine(self.folder / "disk").why("the boot sector, partition table and boot partition of disk")
            self.assertIn("has changed", why)

    def test_a_disk_that_never_appears_is_named(self):
        result = self.examine(self.volume(), "--seconds", 2, serials=["sandpool-absent", "disk"])
        self.assertEqual(result.notes, [("sandpool-absent", "no disk with this serial appeared")])
        self.assertEqual(result.changes, {"/dropped": "created"})

    def test_an_image_can_be_examined_without_sandpool(self):
        run("python3", "-m", "sandpool_examine", "--since", "2023-11-14T23:15:00+01:00", self.volume(), cwd=self.work)
        result = Result(self.work)
        self.assertEqual(
            (result.files["/dropped"]["volume"], result.content("/dropped")), (f"{self.folder}/volume", b"payload")
        )

    def test_with_nothing_to_examine_there_is_no_report(self):
        command = ["python3", "-m", "sandpool_examine"]
        done = subprocess.run(command, cwd=self.work, capture_output=True, text=True, check=False)
        self.assertEqual((done.returncode, list(self.work.iterdir())), (2, []))
        self.assertIn("there is no sandpool.json here", done.stderr)
