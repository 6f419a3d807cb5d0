"""YARA rules."""

from case import Case, sha256
from ext_image import ExtImage

RULE = 'rule %s { strings: $text = "%s" condition: $text }'


class Rules(Case):
    def setUp(self):
        super().setUp()
        image = ExtImage(self.folder / "disk")
        image.write("/old", b"marker")
        image.launch()
        for path, content in [("/one", b"a marker"), ("/same", b"a marker"), ("/clean", b"nothing")]:
            image.write(path, content)
        self.disk = image.finish()
        (self.work / "good.yar").write_text(RULE % ("marked", "marker"))

    def matches(self, result):
        return sorted((match["rule"], match["path"]) for match in result.report["yara"])

    def test_rules_run_on_the_sample_and_on_what_it_wrote(self):
        (self.work / "more.yara").write_text(RULE % ("script", "#!/bin/sh"))
        (self.work / "a_b.sh").write_bytes(b"#!/bin/sh marker")
        result = self.examine(self.disk, sample={"name": "a b.sh", "sha256": sha256(b"#!/bin/sh marker")})
        expected = [("marked", "/one"), ("marked", "/same"), ("marked", "a_b.sh"), ("script", "a_b.sh")]
        self.assertEqual((self.matches(result), result.notes), (expected, []))

    def test_a_broken_file_of_rules_does_not_stop_the_others(self):
        (self.work / "broken.yar").write_text("rule {")
        result = self.examine(self.disk)
        self.assertEqual(self.matches(result), [("marked", "/one"), ("marked", "/same")])
        self.assertIn("they do not compile: broken.yar(1): syntax error", result.why("the rules in broken.yar"))

    def test_a_sample_cannot_supply_rules(self):
        (self.work / "sample.yar").write_text("rule planted { condition: true }")
        result = self.examine(self.disk, sample={"name": "sample.yar", "sha256": None})
        self.assertEqual(self.matches(result), [("marked", "/one"), ("marked", "/same")])

    def test_a_sample_that_is_not_an_input_is_said_not_to_be_scanned(self):
        result = self.examine(self.disk, sample={"name": "absent", "sha256": sha256(b"absent")})
        self.assertEqual(result.notes, [("the sample, by YARA", "it is not among this stage's inputs")])
