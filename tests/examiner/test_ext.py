"""What a sample does to ext2, ext3 and ext4."""

import os
import random

from case import BUILT, IN_2001, LAUNCH, STATE, Case, sha256
from ext_image import INDEX, ExtImage

WORK = "/var/tmp/sandpool"


class Changes(Case):
    def setUp(self):
        super().setUp()
        self.image = ExtImage(self.folder / "disk")
        self.image.mkdir("/etc", "/etc/deep", "/opt")
        self.image.write("/etc/passwd", b"root")
        self.image.write("/etc/deep/old", b"old")

    def test_an_untouched_disk_has_nothing_to_report(self):
        self.image.launch()
        result = self.examine(self.image.finish(), pool="linux", frozen=True)
        stage = {"name": "detonate", "startTime": "2023-11-14T22:14:00Z", "guestTime": LAUNCH}
        expected = {
            "version": 1,
            "sample": None,
            "stages": [stage | {"pool": "linux", "frozen": True}],
            "counts": {"created": 0, "changed": 0, "deleted": 0},
            "files": [],
            "yara": [],
            "notExamined": [],
        }
        self.assertEqual(result.report, expected | {"network": None})
        self.assertEqual(os.listdir(self.work / "changed"), [])

    def test_a_file_that_claims_to_be_from_2001_is_found_and_saved(self):
        self.image.launch()
        self.image.write("/etc/dropped", b"payload")
        self.image.do(f"sif /etc/dropped mtime @{IN_2001}")
        result = self.examine(self.image.finish())
        expected = {
            "stage": "detonate",
            "volume": "disk",
            "path": "/etc/dropped",
            "change": "created",
            "kind": "file",
            "bytes": 7,
            "sha256": sha256(b"payload"),
            "saved": True,
            "changeTime": "2023-11-14T22:16:40Z",
            "modifyTime": "2001-09-09T01:46:40Z",
            "target": None,
            "own": False,
        }
        self.assertEqual(result.report["files"], [expected])
        self.assertEqual((result.content("/etc/dropped"), result.notes), (b"payload", []))

    def test_files_that_are_changed_replaced_or_deleted_are_told_apart(self):
        self.image.write("/opt/tool", b"first")
        self.image.launch()
        self.image.stamp("/etc/passwd", "ctime")
        self.image.remove("/opt/tool")
        self.image.write("/opt/tool", b"second")
        self.image.remove("/etc/deep/old")
        self.image.remove("/etc/deep", "rmdir")
        result = self.examine(self.image.finish())
        deleted = {"/etc/deep": "deleted", "/etc/deep/old": "deleted"}
        self.assertEqual(result.changes, {"/etc/passwd": "changed", "/opt/tool": "changed"} | deleted)
        self.assertEqual(result.report["counts"], {"created": 0, "changed": 2, "deleted": 2})
        self.assertEqual((result.files["/etc/deep"]["kind"], result.content("/opt/tool")), ("folder", b"second"))

    def test_deletions_are_said_to_be_unknown_once_the_index_is_touched(self):
        self.image.launch()
        self.image.stamp(INDEX, "ctime")
        self.image.remove("/etc/passwd")
        result = self.examine(self.image.finish())
        self.assertEqual(result.changes, {INDEX: "changed"})
        self.assertIn("forgets their names", result.why("deleted files on disk"))

    def test_what_was_done_to_the_template_is_not_the_samples_doing(self):
        self.image.launch()
        self.image.at(BUILT + 50)
        self.image.remove("/etc/deep/old")
        self.image.mkdir("/opt/monitor")
        self.image.write("/opt/monitor/program", b"added")
        self.image.at(LAUNCH + 1)
        self.image.write("/opt/a")
        self.image.write("/opt/monitor/b")
        result = self.examine(self.image.finish())
        self.assertEqual((result.changes, result.notes), ({"/opt/a": "created", "/opt/monitor/b": "created"}, []))

    def test_files_count_when_their_folder_is_moved(self):
        self.image.launch()
        self.image.move("/etc/deep", "/opt/moved")
        self.image.stamp("/opt/moved", "mtime")
        result = self.examine(self.image.finish())
        created = {"/opt/moved": "created", "/opt/moved/old": "created"}
        self.assertEqual(result.changes, created | {"/etc/deep": "deleted", "/etc/deep/old": "deleted"})
        self.assertEqual(result.content("/opt/moved/old"), b"old")

    def test_without_an_index_a_moved_folder_is_listed_with_a_doubt(self):
        self.image.launch(with_index=False)
        self.image.move("/etc/deep", "/opt/moved")
        result = self.examine(self.image.finish())
        self.assertEqual(result.changes, {"/opt/moved": "changed", "/opt/moved/old": "changed"})
        self.assertIn("may have been moved", result.why("/opt/moved on disk"))

    def test_links_pipes_and_odd_names_are_reported(self):
        self.image.launch()
        self.image.symlink("/opt/short", "/etc/passwd")
        self.image.symlink("/opt/long", "/é" * 50)
        self.image.do("mknod pipe p")
        self.image.write("/opt/résumé 文", b"1")
        self.image.write(os.fsdecode(b"/opt/\xff"), b"2")
        self.image.write(r"/opt/\xff", b"3")
        result = self.examine(self.image.finish())
        self.assertEqual(
            [result.content(f"/opt/{name}") for name in ("résumé 文", r"\xff", r"\x5cxff")], [b"1", b"2", b"3"]
        )
        found = [
            (file["kind"], file["target"]) for file in map(result.files.get, ("/opt/short", "/opt/long", "/opt/pipe"))
        ]
        self.assertEqual(found, [("link", "/etc/passwd"), ("link", "/é" * 50), ("other", None)])

    def test_holes_and_reserved_blocks_come_back_as_zeros(self):
        # The reserved blocks are those of a deleted file, whose bytes must not show through.
        self.image.launch()
        self.image.write("/opt/earlier", b"stale" * 400_000)
        self.image.remove("/opt/earlier")
        contents = {
            "/opt/few": bytes(8192) + b"a" * 4096 + bytes(16384) + b"b" * 4096 + bytes(9000),
            "/opt/many": b"".join(bytes(8192) + bytes([number + 1]) * 4096 for number in range(30)) + bytes(5000),
        }
        for path, content in contents.items():
            self.image.write(path, content)
            self.image.write(f"{path}-reserved", content)
            self.image.do(f"fallocate {path}-reserved 0 {len(content) // 4096}")
        result = self.examine(self.image.finish())
        for path, content in contents.items():
            self.assertEqual(sha256(result.content(path)), sha256(content), path)
            self.assertEqual(sha256(result.content(f"{path}-reserved")), sha256(content), path)

    def test_the_start_of_the_stage_stands_in_for_an_unknown_clock(self):
        self.image.launch()
        self.image.write("/opt/dropped")
        result = self.examine(self.image.finish(), guestTime=None)
        self.assertEqual(result.changes, {"/opt/dropped": "created"})
        self.assertIn("clock was not known", result.why("the time of the launch in stage detonate"))


class Variants(Case):
    def test_each_kind_of_ext_gives_the_same_content(self):
        large = random.Random(1).randbytes(1_500_000)
        kinds = [("ext2", "-b 1024"), ("ext3", "-b 2048"), ("ext4", "-b 1024"), ("ext4", "-b 4096 -O inline_data")]
        for kind, options in kinds:
            with self.subTest(kind=kind, options=options):
                image = ExtImage(self.folder / "disk", kind, options=options)
                image.launch()
                image.mkdir("/new")
                image.write("/new/small", b"small")
                image.write("/new/large", large)
                result = self.examine(image.finish())
                self.assertEqual(result.changes, dict.fromkeys(["/new", "/new/small", "/new/large"], "created"))
                self.assertEqual((result.content("/new/small"), result.notes), (b"small", []))
                self.assertEqual(sha256(result.content("/new/large")), sha256(large))

    def test_small_inodes_cannot_tell_created_from_changed(self):
        image = ExtImage(self.folder / "disk", "ext2", options="-I 128")
        image.launch()
        image.at(LAUNCH)
        image.write("/dropped")
        result = self.examine(image.finish(), guestTime=LAUNCH + 0.9)
        self.assertEqual(result.changes, {"/dropped": "changed"})
        self.assertIn("no creation times", result.why("disk"))


class OwnFiles(Case):
    def setUp(self):
        super().setUp()
        self.image = ExtImage(self.folder / "disk")
        self.image.mkdir("/var", "/var/tmp")
        self.image.launch()
        self.image.at(LAUNCH - 1)
        self.image.mkdir(WORK, f"{WORK}/.sandpool", f"{WORK}/{STATE}")
        self.image.write(f"{WORK}/sample", b"sample")
        self.image.write(f"{WORK}/helper", b"helper")
        self.image.at(LAUNCH + 1)

    def examine_work(self):
        inputs = [{"name": name, "sha256": sha256(name.encode())} for name in ("sample", "helper")]
        return self.examine(self.image.finish(), workDir=WORK, inputs=inputs)

    def test_sandpools_files_are_neither_counted_nor_saved(self):
        folders = [f"{WORK}/.sandpool/copies", f"{WORK}/.sandpool/copies/17"]
        files = [f"{WORK}/{name}" for name in (".sandpool/printed", ".sandpool/copies/17/0", f"{STATE}/runner.99")]
        self.image.mkdir(*folders)
        for path in files:
            self.image.write(path, b"own")
        for path in (WORK, f"{WORK}/sample"):
            self.image.stamp(path, "ctime")
        result = self.examine_work()
        self.assertEqual(result.own, {*folders, *files, WORK, f"{WORK}/sample"})
        self.assertEqual((result.changes, result.notes, os.listdir(self.work / "changed")), ({}, [], []))
        self.assertEqual(result.report["counts"], {"created": 0, "changed": 0, "deleted": 0})

    def test_the_work_folder_is_no_hiding_place(self):
        hidden = {f"{WORK}/{name}": name.encode() for name in ("dropped", ".sandpool/x", f"{STATE}/x")}
        hidden[f"{WORK}/{STATE}/payload"] = b"x" * 2_000_000
        for path, content in hidden.items():
            self.image.write(path, content)
        self.image.remove(f"{WORK}/helper")
        self.image.write(f"{WORK}/helper", b"another")
        self.image.remove(f"{WORK}/sample")
        result = self.examine_work()
        inputs = {f"{WORK}/helper": "changed", f"{WORK}/sample": "deleted"}
        self.assertEqual(result.changes, dict.fromkeys(hidden, "created") | inputs)
        self.assertEqual({path: result.content(path) for path in hidden}, hidden)

    def test_the_inputs_are_deleted_with_the_work_folder(self):
        self.image.remove(WORK, "unlink")
        result = self.examine_work()
        self.assertEqual(result.changes, {f"{WORK}/sample": "deleted", f"{WORK}/helper": "deleted"})
