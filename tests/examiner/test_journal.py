"""A guest that was not frozen, and has its latest changes only in the journal."""

from case import Case
from ext_image import BLOCK, ExtImage, unfrozen

# A block that begins as the journal's own blocks do is stored there in another form.
CONTENT = b"\xc0\x3b\x39\x98 dropped"


class Replay(Case):
    def unfrozen(self, options="", opening="jo", writing="jw", then=()):
        image = ExtImage(self.folder / "disk", options=f"-b {BLOCK} {options}")
        image.launch()
        return unfrozen(image, CONTENT, opening, writing, then)

    def test_a_committed_change_is_seen_and_the_disk_is_left_alone(self):
        for options, opening in [
            ("", "jo -c -v 3"),
            ("", "jo -c -v 2"),
            ("", "jo"),
            ("-O ^64bit,^metadata_csum", "jo"),
        ]:
            with self.subTest(options=options, opening=opening):
                disk = self.unfrozen(options, opening)
                untouched = disk.read_bytes()
                result = self.examine(disk)
                self.assertEqual((result.changes, result.content("/dropped")), ({"/dropped": "created"}, CONTENT))
                self.assertIn("its journal was replayed", result.why("disk"))
                self.assertTrue(disk.read_bytes() == untouched)

    def test_a_change_that_was_not_committed_is_left_out(self):
        result = self.examine(self.unfrozen(writing="jw -c"))
        self.assertEqual(result.changes, {})
        self.assertIn("the last writes may be missing", result.why("disk"))

    def test_a_revoked_block_is_read_from_the_disk(self):
        result = self.examine(self.unfrozen(then=["jw -r {}"]))
        self.assertEqual(result.content("/dropped"), bytes(len(CONTENT)))

    def test_a_corrupt_journal_is_said_not_to_be_replayed(self):
        disk = self.unfrozen()
        disk.write_bytes(disk.read_bytes().replace(b"\xc0\x3b\x39\x98\0\0\0\4", bytes(8)))
        result = self.examine(disk)
        self.assertEqual(result.changes, {})
        self.assertIn("was not replayed, so recent changes may be missing: the journal is corrupt", result.why("disk"))
