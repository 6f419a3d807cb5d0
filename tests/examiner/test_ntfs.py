"""What a sample does to NTFS."""

import random

from case import IN_2001, STATE, Case, partitioned, sha256
from ntfs_image import NtfsImage, backdate, leave_log_open


class Changes(Case):
    def setUp(self):
        super().setUp()
        self.image = NtfsImage(self.folder / "disk")
        self.image.mkdir("/Users", "/Users/lab", "/Sandpool")
        for name in ("notes.txt", "untouched.txt", "victim.doc"):
            self.image.write(f"/Users/lab/{name}", b"old")
        self.image.write("/Sandpool/sample.exe", b"MZ")
        self.launch = self.image.launch()

    def examine_image(self, **stage):
        return self.examine(self.image.finish(), guestTime=self.launch, **stage)

    def test_an_untouched_volume_has_nothing_to_report(self):
        result = self.examine_image()
        self.assertEqual((result.files, result.notes), ({}, []))

    def test_a_dirty_volume_gives_its_files_streams_and_names(self):
        large = random.Random(1).randbytes(1_500_000)
        self.image.mkdir("/Users/lab/Ünï")
        self.image.write("/Users/lab/Ünï/счёт 🧾.exe", large)
        self.image.overwrite("/Users/lab/notes.txt", b"hidden", stream="тайна")
        self.image.overwrite("/", b"at the root", stream="root")
        self.image.mark_dirty()
        disk = partitioned(self.folder / "whole", [self.image.finish().read_bytes()], "gpt")
        result = self.examine(disk, guestTime=self.launch)
        created = dict.fromkeys(["/Users/lab/Ünï", "/Users/lab/Ünï/счёт 🧾.exe"], "created")
        changed = dict.fromkeys(["/Users/lab/notes.txt", "/Users/lab/notes.txt:тайна", "/:root"], "changed")
        self.assertEqual(result.changes, created | changed)
        self.assertEqual(sha256(result.content("/Users/lab/Ünï/счёт 🧾.exe")), sha256(large))
        self.assertEqual([result.content(path) for path in changed], [b"old", b"hidden", b"at the root"])
        self.assertEqual(result.files["/Users/lab/notes.txt:тайна"]["kind"], "stream")
        self.assertIn("not cleanly unmounted", result.why("disk/1"))

    def test_an_open_log_shows_that_windows_was_still_running(self):
        disk = self.image.finish()
        leave_log_open(disk)
        self.assertIn("not cleanly unmounted", self.examine(disk, guestTime=self.launch).why("disk"))

    def test_a_file_with_all_its_times_set_to_2001_is_found_by_its_name(self):
        self.image.write("/Users/stomped.dll", b"payload")
        disk = self.image.finish()
        backdate(disk, "stomped.dll", IN_2001)
        result = self.examine(disk, guestTime=self.launch)
        self.assertEqual(result.changes, {"/Users/stomped.dll": "created"})
        self.assertEqual(result.files["/Users/stomped.dll"]["modifyTime"], "2001-09-09T01:46:40Z")

    def test_a_deleted_file_is_named(self):
        self.image.delete("/Users/lab/victim.doc")
        result = self.examine_image()
        self.assertEqual(result.changes, {"/Users/lab/victim.doc": "deleted"})
        self.assertIn("not the time of deletion", result.why("deleted files on disk"))

    def test_a_junction_is_a_link_and_is_not_followed(self):
        self.image.junction("/Users/all", r"C:\Users")
        result = self.examine_image()
        found = [(file["path"], file["kind"], file["target"]) for file in result.report["files"]]
        self.assertEqual(found, [("/Users/all", "link", r"C:\Users")])

    def test_own_files_are_known_in_any_case_but_their_streams_are_not_own(self):
        own = ["/Sandpool/.sandpool", f"/Sandpool/{STATE}", f"/Sandpool/{STATE}/answer", "/Sandpool/sample.exe"]
        self.image.mkdir(*own[:2])
        self.image.write(own[2], b"sandpool started")
        self.image.overwrite(own[3], b"hidden", stream="x")
        result = self.examine_image(workDir=r"C:\sandpool", inputs=[{"name": "sample.exe", "sha256": sha256(b"MZ")}])
        self.assertEqual((result.own, result.changes), (set(own), {"/Sandpool/sample.exe:x": "changed"}))
