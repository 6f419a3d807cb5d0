"""Disks that are meant to exhaust or break the examiner."""

import random
import time

from case import MIB, Case
from ext_image import ExtImage

# Makes the reading of one folder end as a fault in native code would.
FAULT = """
import ctypes
from sandpool_examine import ext, limits
limits.STEP_SECONDS = 1
entries = ext.Ext.entries
ext.Ext.entries = lambda self, folder: {fault} if folder == {inode} else entries(self, folder)
"""


class Bounds(Case):
    def setUp(self):
        super().setUp()
        self.image = ExtImage(self.folder / "disk", size="64M")
        self.image.mkdir("/bad", "/etc", "/tmp")
        self.image.write("/bad/old")
        self.image.launch()
        self.image.mkdir("/etc/a", "/etc/a/b")
        self.image.write("/etc/a/b/dropped", b"payload")

    def examine_all(self, *options, **keywords):
        """Examines the image, which must be quick and must find the dropped file, whatever else is there."""
        disk, start = self.image.finish(), time.monotonic()
        result = self.examine(disk, *options, **keywords)
        self.assertLess(time.monotonic() - start, 20)
        self.assertEqual(result.content("/etc/a/b/dropped"), b"payload")
        self.assertLessEqual(result.size, 8 * MIB)
        return result

    def inode(self, path):
        return int(self.image.ask(f"stat {path}").split()[1])

    def test_a_folder_of_a_million_files_is_cut_short(self):
        self.image.flood("/tmp/million", 1_000_000)
        result = self.examine_all()
        self.assertEqual(result.report["counts"], {"created": 1005, "changed": 0, "deleted": 0})
        self.assertEqual(sum(file["saved"] for file in result.files.values()), 102)
        self.assertIn("of which 100 are saved", result.why("more than is named here"))
        self.assertIn("more than 1000 changes", result.why("/tmp/million on disk"))

    def test_a_flood_of_files_does_not_hide_the_folders_beside_them(self):
        for number in range(1100):
            self.image.write(f"/tmp/{number}")
        self.image.mkdir("/tmp/last")
        self.image.write("/tmp/last/hidden", b"hidden")
        self.assertEqual(self.examine_all().content("/tmp/last/hidden"), b"hidden")

    def test_many_long_names_do_not_burst_the_report(self):
        self.image.mkdir("/tmp/tree")
        for number in range(7):
            self.image.flood(f"/tmp/tree/{number}", 1000, name_length=248)
        result = self.examine_all()
        self.assertIn("more than 5000 changes", result.why("/tmp/tree on disk"))
        left_out = result.report["counts"]["created"] - len(result.files)
        self.assertIn("no room to list them", result.why(f"{left_out} changes"))

    def test_a_lone_file_is_saved_before_those_in_a_crowd(self):
        for name in "abc":
            self.image.write(f"/tmp/{name}")
        result = self.examine_all(patch="from sandpool_examine import limits; limits.SAVED_FILES = 1")
        self.assertEqual(result.why("the content of /tmp/a on disk"), "at most 1 files are saved")

    def test_a_huge_file_is_listed_but_not_read(self):
        self.image.write("/tmp/huge", b"x")
        self.image.do(f"sif /tmp/huge size {1 << 40}")
        result = self.examine_all()
        file = result.files["/tmp/huge"]
        self.assertEqual((file["bytes"], file["sha256"], file["saved"]), (1 << 40, None, False))
        self.assertEqual(result.notes, [("the content of /tmp/huge on disk", f"it is larger than {32 * MIB} bytes")])

    def test_small_files_are_saved_before_large_ones(self):
        self.image.write("/large", b"x" * 5000)
        result = self.examine_all("--saved-bytes", 5000)
        self.assertEqual(result.notes, [("the content of /large on disk", "at most 5000 bytes are saved in all")])

    def test_a_loop_of_folders_is_left_after_one_turn(self):
        self.image.do("link /etc /etc/a/b/loop")
        result = self.examine_all()
        self.assertEqual(set(result.changes), {"/etc/a", "/etc/a/b", "/etc/a/b/dropped", "/etc/a/b/loop"})
        self.assertIn("loop", result.why("/etc/a/b/loop on disk"))

    def test_deep_folders_are_left_at_the_limit(self):
        self.image.mkdir(*("/d" * depth for depth in range(1, 80)))
        self.assertEqual(self.examine_all().notes, [("/d" * 65 + " on disk", "it is too deep")])

    def test_a_corrupt_folder_is_named_and_its_files_do_not_pass_for_deleted(self):
        self.image.stamp("/bad", "ctime", "mtime")
        self.image.do("zap_block -f /bad -p 0xff 0")
        result = self.examine_all()
        self.assertEqual(result.notes, [("/bad on disk", "a part of its list of entries is corrupt")])
        self.assertEqual(result.report["counts"]["deleted"], 0)

    def test_a_corrupt_file_is_listed_but_not_saved(self):
        self.image.write("/tmp/broken", b"content")
        self.image.do("sif /tmp/broken block[0] 0", "clri /bad/old")
        result = self.examine_all()
        self.assertEqual((result.changes["/tmp/broken"], result.files["/tmp/broken"]["saved"]), ("created", False))
        self.assertEqual({what for what, _ in result.notes}, {"/bad on disk", "the content of /tmp/broken on disk"})

    def test_random_damage_always_gives_a_report(self):
        disk = self.image.finish()
        table = int(self.image.ask("imap /").split("block ")[-1].split(",")[0]) * 4096
        whole = disk.read_bytes()[: table + 8192]
        for seed in range(8):
            chance, damaged = random.Random(seed), bytearray(whole)
            for start, end in [(1024, 1400), (4096, 4200), (table, table + 8192)]:
                for _ in range((end - start) // 60):
                    damaged[chance.randrange(start, end)] = chance.randrange(256)
            with disk.open("r+b") as file:
                file.write(damaged)
            result = self.examine(disk, "--seconds", 5)
            self.assertTrue(result.notes or "/etc/a/b/dropped" in result.changes, seed)

    def test_a_crash_costs_one_folder(self):
        result = self.examine_all(patch=FAULT.format(fault="ctypes.string_at(0)", inode=self.inode("/bad")))
        self.assertEqual(result.notes, [("/bad on disk", "the program that read it crashed")])

    def test_a_hang_costs_one_folder(self):
        result = self.examine_all(patch=FAULT.format(fault="ctypes.CDLL(None).pause()", inode=self.inode("/bad")))
        self.assertEqual(result.notes, [("/bad on disk", "the time for it ran out")])

    def test_what_was_found_is_saved_when_the_time_runs_out(self):
        self.image.write("/first", b"first")
        patch = FAULT.format(fault="ctypes.CDLL(None).pause()", inode=self.inode("/bad")) + "limits.STEP_SECONDS = 30"
        result = self.examine(self.image.finish(), "--seconds", 3, patch=patch)
        self.assertEqual((result.changes, result.content("/first")), ({"/first": "created"}, b"first"))
        self.assertEqual(result.why("/etc/ and 3 more folders on disk"), "the time for it ran out")
