"""Runs the examiner as a stage would, in a work folder of its own."""

import hashlib
import json
import subprocess
import tempfile
import unittest
from pathlib import Path

# The times of the ext images: the template is built, the sample is launched, and it acts.
BUILT, LAUNCH, LATER = 1_700_000_000, 1_700_000_100, 1_700_000_200
IN_2001 = 1_000_000_000
MIB = 1 << 20
STATE = ".sandpool/0123456789abcdef0123456789abcdef"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def run(*command: object, stdin: bytes = b"", **options) -> subprocess.CompletedProcess:
    done = subprocess.run([str(word) for word in command], input=stdin, capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done


class Result:
    def __init__(self, work: Path) -> None:
        self.work = work
        self.size = (work / "report.json").stat().st_size
        self.report = json.loads((work / "report.json").read_text(encoding="utf-8"))
        self.files = {file["path"]: file for file in self.report["files"]}
        self.changes = {path: file["change"] for path, file in self.files.items() if not file["own"]}
        self.own = {path for path, file in self.files.items() if file["own"]}
        self.notes = [(note["what"], note["why"]) for note in self.report["notExamined"]]

    def content(self, path: str) -> bytes:
        """Returns what was saved for a path, which must have the hash and size that the report gives."""
        file = self.files[path]
        assert file["saved"], (file, self.notes)
        content = (self.work / "changed" / file["sha256"]).read_bytes()
        assert (sha256(content), len(content)) == (file["sha256"], file["bytes"])
        return content

    def why(self, what: str) -> str:
        whys = [why for about, why in self.notes if about == what]
        assert whys, self.notes
        return "\n".join(whys)


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.work = self.folder / "work"
        self.work.mkdir()

    def examine(self, image: Path, *options: object, sample: dict | None = None, patch: str = "", **stage) -> Result:
        """Examines an image as the disk `disk`. `patch` is code that runs first, to plant a fault."""
        stage = {
            "name": "detonate",
            "startTime": "2023-11-14T22:14:00Z",
            "guestTime": LAUNCH,
            "workDir": None,
            "inputs": [],
            "serials": ["disk"],
        } | stage
        (self.work / "sandpool.json").write_text(json.dumps({"version": 1, "sample": sample, "stages": [stage]}))
        program = f"{patch}\nfrom sandpool_examine.cli import main\nmain()"
        done = run("python3", "-c", program, f"--disk=disk={image}", *options, cwd=self.work)
        self.assertEqual(done.stderr.decode(), "")
        return Result(self.work)


def partitioned(path: Path, volumes: list[bytes], table: str = "dos") -> Path:
    """Writes a disk that has each volume as a partition."""
    starts = [MIB + sum(map(len, volumes[:number])) for number in range(len(volumes) + 1)]
    with path.open("wb") as disk:
        disk.truncate(starts[-1] + MIB)
        disk.seek(MIB)
        disk.writelines(volumes)
    lines = [f"start={start // 512}, size={len(volume) // 512}\n" for start, volume in zip(starts, volumes)]
    run("sfdisk", "--quiet", "--no-reread", "--no-tell-kernel", "--label", table, path, stdin="".join(lines).encode())
    return path
