"""The paths that are known to have been on a volume before the launch."""

from collections.abc import Iterator

from .index import Index
from .volume import Entry, Kind


class Before:
    def __init__(self, index: Index | None) -> None:
        self._index = index
        self._folders: dict[str, dict[str, Kind]] = {}
        for path, kind in index.kinds.items() if index else []:
            self.add(path, kind)

    def add(self, path: str, kind: Kind) -> None:
        folder, _, name = path.rpartition("/")
        self._folders.setdefault(folder, {})[name] = kind

    def has(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name in self.names_in(folder)

    def names_in(self, folder: str) -> dict[str, Kind]:
        return self._folders.get(folder, {})

    def below(self, folder: str) -> Iterator[tuple[str, Kind]]:
        for name, kind in self.names_in(folder).items():
            yield f"{folder}/{name}", kind
            yield from self.below(f"{folder}/{name}")

    def has_index(self) -> bool:
        return self._index is not None

    def covers(self, entry: Entry) -> bool:
        """Returns whether the entry came with the image, so that its first path is certain to be known."""
        return self._index is not None and entry.created is not None and entry.created == self._index.created
