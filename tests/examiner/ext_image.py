"""Makes ext images with debugfs, and stamps their files as Linux would."""

import os
import struct
from pathlib import Path
from posixpath import basename, dirname

from case import BUILT, LATER, run

BLOCK = 4096
INDEX = "/usr/lib/sandpool/index"


class ExtImage:
    """Commands gather until the image is needed. Their time is BUILT until `launch`, and LATER from then on."""

    def __init__(self, path: Path, kind: str = "ext4", size: str = "16M", options: str = "-b 4096") -> None:
        self._path = path
        self._now = BUILT
        self._commands: list[str] = []
        self._index = ["d /lost+found"]
        run("mke2fs", "-q", "-F", "-t", kind, *options.split(), path, size, env=self._environment())

    def launch(self, with_index: bool = True, boot: str = "0 0") -> None:
        if with_index:
            self.mkdir("/usr", "/usr/lib", "/usr/lib/sandpool")
            self.write(INDEX, "\n".join([boot, *self._index, f"f {INDEX}"]).encode())
        self.at(LATER)

    def at(self, time: int) -> None:
        self.finish()
        self._now = time

    def finish(self) -> Path:
        script, self._commands = os.fsencode("\n".join(self._commands)), []
        done = run("debugfs", "-w", "-f", "-", self._path, stdin=script, env=self._environment())
        assert not done.stderr.splitlines()[1:], done.stderr
        return self._path

    def do(self, *commands: str) -> None:
        self._commands += commands

    def ask(self, command: str) -> str:
        return run("debugfs", "-R", command, self.finish()).stdout.decode()

    def mkdir(self, *paths: str) -> None:
        for path in paths:
            self._create("d", path, f'mkdir "{basename(path)}"')

    def write(self, path: str, content: bytes = b"") -> None:
        source = self._path.with_name(f"content-{len(self._commands)}")
        source.write_bytes(content)
        self._create("f", path, f'write {source} "{basename(path)}"')

    def symlink(self, path: str, target: str) -> None:
        self._create("l", path, f'symlink "{basename(path)}" "{target}"')

    def remove(self, path: str, command: str = "rm") -> None:
        self.do(f'{command} "{path}"')
        self.stamp(dirname(path), "ctime", "mtime")

    def move(self, path: str, new_path: str) -> None:
        self.do(f'link "{path}" "{new_path}"')
        self.remove(path, "unlink")
        self.stamp(dirname(new_path), "ctime", "mtime")
        self.stamp(new_path, "ctime")

    def stamp(self, path: str, *times: str) -> None:
        self.do(*(f'sif "{path}" {time} @{self._now}' for time in times))

    def flood(self, path: str, count: int, name_length: int = 8) -> None:
        """Makes a folder of many names for one new file. The folder is written as a file, which is far quicker."""
        self.write(f"{path}-seed", b"flood")
        inode = int(self.ask(f"stat {path}-seed").split()[1])
        length = 8 + name_length
        each = 4096 // length
        blocks = []
        for first in range(0, count, each):
            numbers = range(first, min(first + each, count))
            lengths = [length] * (len(numbers) - 1) + [4096 - length * (len(numbers) - 1)]
            records = (
                struct.pack("<IHBB", inode, its_length, name_length, 1) + (b"%d" % number).rjust(name_length, b"\1")
                for number, its_length in zip(numbers, lengths)
            )
            blocks.append(b"".join(records).ljust(4096, b"\0"))
        self.write(path, b"".join(blocks))
        self.do(f"sif {path} links_count 2", f"sif {path} mode 040755")

    def _create(self, kind: str, path: str, command: str) -> None:
        self.do(f'cd "{dirname(path)}"', command)
        self.stamp(dirname(path), "ctime", "mtime")
        self._index.append(f"{kind} {path}")

    def _environment(self) -> dict[str, str]:
        return os.environ | {"E2FSPROGS_FAKE_TIME": str(self._now)}


def unfrozen(image: ExtImage, content: bytes, opening="jo", writing="jw", then=()) -> Path:
    """Puts in the journal all the blocks that writing /dropped would change, and returns the image."""
    before, blocks = image.finish().read_bytes(), image.finish().with_name("blocks")
    image.write("/dropped", content)
    content_block = image.ask("blocks /dropped").strip()
    after = image.finish().read_bytes()
    places = [at for at in range(BLOCK, len(after), BLOCK) if before[at : at + BLOCK] != after[at : at + BLOCK]]
    blocks.write_bytes(b"".join(after[at : at + BLOCK] for at in places))
    image.finish().write_bytes(before)
    numbers = ",".join(str(at // BLOCK) for at in places)
    lines = (line.format(content_block) for line in then)
    image.do(opening, f"{writing} -b {numbers} {blocks}", *lines, "jc", "feature needs_recovery")
    return image.finish()
