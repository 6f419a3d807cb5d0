"""A gateway's network.json."""

import json

from case import MIB, Case
from ext_image import ExtImage

TLS = {"serverName": None, "address": "203.0.113.7", "port": 443, "count": 2}
NETWORK = {
    "dns": [{"name": "a.example", "type": "A", "count": 1, "answer": "198.18.0.1", "time": "2023-11-14T22:15:00.000Z"}],
    "http": [],
    "tls": [TLS],
    "connections": [{"protocol": "icmp", "address": "203.0.113.7", "port": None, "count": 1}],
    "incomplete": ["the capture was cut at 1000 bytes"],
}


def given(**changes) -> str:
    return json.dumps({"version": 1} | NETWORK | changes)


class Network(Case):
    def setUp(self):
        super().setUp()
        image = ExtImage(self.folder / "disk")
        image.launch()
        image.write("/new", b"new")
        self.disk = image.finish()

    def test_without_the_file_there_is_no_network(self):
        result = self.examine(self.disk)
        self.assertEqual((result.report["network"], result.notes), (None, []))

    def test_the_known_fields_go_into_the_report_and_gaps_into_its_notes(self):
        (self.work / "network.json").write_text(given(tls=[TLS | {"unknown": float("nan")}]))
        result = self.examine(self.disk)
        self.assertEqual(result.report["network"], NETWORK)
        self.assertEqual(result.notes, [("the network", "the capture was cut at 1000 bytes")])

    def test_an_unreadable_file_costs_only_the_network(self):
        for content, why in [
            (given()[:-5], "Unterminated string"),
            ("[" * 100_000, "recursion"),
            (given(version=2), "only version 1"),
            (given(http=None), "`http` is missing"),
            (given(tls=[TLS | {"port": 70_000}]), "no valid `port`"),
            (given(tls=[TLS | {"count": True}]), "no valid `count`"),
            (given() + " " * 4 * MIB, "more than"),
        ]:
            (self.work / "network.json").write_text(content)
            result = self.examine(self.disk)
            self.assertEqual((result.report["network"], result.changes), (None, {"/new": "created"}))
            self.assertIn(why, result.why("the network"))

    def test_a_sample_cannot_supply_the_network(self):
        (self.work / "network.json").write_text(given())
        result = self.examine(self.disk, sample={"name": "network.json", "sha256": None})
        self.assertIsNone(result.report["network"])
        self.assertIn("the name of the sample", result.why("the network"))
