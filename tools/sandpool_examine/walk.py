"""Walks one volume, and decides what was created, changed or deleted.

Every folder is read, since a change to a file leaves no mark on the folders above it. Paths are relative to the
volume, and its root is the empty path.
"""

import heapq
from collections import Counter
from typing import NamedTuple

from . import limits
from .before import Before
from .limits import MIB, Deadline
from .listing import list_folder
from .own import WorkFolder
from .report import Change, Report, Source, Verb
from .volume import Entry, Kind, Summary
from .worker import OUT_OF_TIME, Unreadable

# The tools image keeps these folders in memory.
NOT_ON_DISK = ("/dev/", "/run/")

EXT_DELETIONS = "this file system forgets their names, and the volume has no unchanged index of its files"
NTFS_DELETIONS = (
    "NTFS keeps the name of a deleted file only until its record is reused, and not the time of deletion; "
    "so some may be missing, and some that are listed may have been deleted before the launch"
)


class Folder(NamedTuple):
    """A folder that has yet to be read."""

    path: str
    entry: Entry
    # The topmost folder, at or above this one, that is new in its place. All below it counts, whatever its times.
    tree: str | None = None
    # The tree may have been moved here, but may as well have had its permissions changed.
    is_doubtful: bool = False


class Walk:
    def __init__(
        self, source: Source, summary: Summary, since: int, before: Before, work: WorkFolder | None, report: Report
    ) -> None:
        self._source = source
        self._summary = summary
        self._since = since
        self._before = before
        self._work = work
        self._report = report
        self._waiting: list[tuple[tuple[bool, bool, int, int], Folder]] = []
        self._seen: set[int] = set()
        self._changes = 0
        self._tree_changes: Counter[str] = Counter()
        self._has_changed_lists = False

    def run(self, deadline: Deadline) -> None:
        if self._before.has_index():
            self._expect_inputs()
        root = self._summary.root
        if self._has_changed_itself(root) and not self._summary.is_ntfs:
            self._add(Folder("", root), "/", "changed", root)
        self._enqueue(Folder("", root))
        while self._waiting and not deadline.has_passed() and self._changes < limits.VOLUME_CHANGES:
            self._read(heapq.heappop(self._waiting)[1], deadline)
        if self._waiting:
            why = OUT_OF_TIME if deadline.has_passed() else f"the volume has more than {limits.VOLUME_CHANGES} changes"
            self._note(f"{self._waiting[0][1].path}/ and {len(self._waiting) - 1} more folders", why)
        if self._has_changed_lists and not self._before.has_index():
            self._note("deleted files", NTFS_DELETIONS if self._summary.is_ntfs else EXT_DELETIONS)

    def _enqueue(self, folder: Folder) -> None:
        inode, size = folder.entry.inode, folder.entry.size
        if inode in self._seen:
            self._note(folder.path, "it leads to a folder that has another path too, as in a loop")
        elif folder.path.count("/") > limits.DEPTH or len(folder.path) > limits.PATH_LENGTH:
            self._note(folder.path, "it is too deep")
        else:
            self._seen.add(inode)
            # Large and new folders come last, since those are what a sample could use to exhaust the bounds.
            heapq.heappush(self._waiting, ((size > MIB, folder.tree is not None, size, len(self._seen)), folder))

    def _read(self, folder: Folder, deadline: Deadline) -> None:
        if folder.tree and self._tree_changes[folder.tree] >= limits.TREE_CHANGES:
            self._note(folder.tree, f"it holds more than {limits.TREE_CHANGES} changes, and the rest was not read")
            return
        since = None if folder.tree else self._since
        try:
            entries, gap = self._source.worker.call(deadline, list_folder, folder.entry.inode, since)
        except Unreadable as error:
            entries, gap = [], str(error)
        if gap:
            self._note(folder.path or "/", gap)
        if self._work and self._work.is_at(folder.path):
            self._expect_inputs(folder.path)

        changes_before = len(self._report.changes)
        present = [entry for entry in entries if not entry.deleted]
        for entry in present:
            self._visit(folder, entry)
        if self._may_have_other_names(folder):
            self._has_changed_lists = True
            self._find_deleted(folder, entries, is_whole=gap is None)
        found = self._report.changes[changes_before:]
        for change in found:
            change.crowd = max(len(found), self._tree_changes[folder.tree or ""])

    def _visit(self, parent: Folder, entry: Entry) -> None:
        path = f"{parent.path}/{entry.name}"
        is_new = self._is_new(parent, path, entry)
        has_changed = self._has_changed_itself(entry)
        if is_new or parent.tree:
            is_created = is_new or not parent.is_doubtful
            self._add(parent, path, "created" if is_created and not self._before.has(path) else "changed", entry)
        elif has_changed:
            self._add(parent, path, "changed", entry)

        if entry.kind != "folder":
            if is_new or has_changed:
                self._add_deleted_below(parent, path)
        elif is_new or parent.tree:
            self._enqueue(Folder(path, entry, parent.tree or path, parent.is_doubtful and not is_new))
        elif has_changed and self._may_have_been_moved(parent, path, entry):
            self._note(path, "it may have been moved here, so all that it holds is listed as changed")
            self._enqueue(Folder(path, entry, path, is_doubtful=True))
        else:
            self._enqueue(Folder(path, entry))

    def _is_new(self, parent: Folder, path: str, entry: Entry) -> bool:
        if self._before.covers(entry):
            return self._may_have_other_names(parent) and not self._before.has(path)
        return entry.created is not None and entry.created >= self._since

    def _has_changed_itself(self, entry: Entry) -> bool:
        # A change to a folder's entries sets both of its times alike, and any other change sets them apart.
        return entry.changed >= self._since and (entry.kind != "folder" or entry.changed != entry.modified)

    def _may_have_other_names(self, folder: Folder) -> bool:
        return folder.tree is not None or folder.entry.changed >= self._since

    def _may_have_been_moved(self, parent: Folder, path: str, entry: Entry) -> bool:
        is_in_place = self._before.covers(entry) or (self._work is not None and self._work.owns(path, entry))
        return self._may_have_other_names(parent) and not is_in_place

    def _expect_inputs(self, folder: str | None = None) -> None:
        """Notes that the inputs were in the work folder, so that a sample that deletes itself is seen to."""
        if self._work and self._work.copied_inputs and not f"{self._work.path}/".startswith(NOT_ON_DISK):
            self._before.add(folder or self._work.path, "folder")
            for name in self._work.copied_inputs:
                self._before.add(f"{folder or self._work.path}/{name}", "file")

    def _find_deleted(self, folder: Folder, entries: list[Entry], is_whole: bool) -> None:
        accounted_for = {entry.name for entry in entries if not entry.deleted}
        for entry in entries:
            if entry.deleted and entry.name not in accounted_for:
                accounted_for.add(entry.name)
                self._add(folder, f"{folder.path}/{entry.name}", "deleted", entry)
        if is_whole:
            for name, kind in self._before.names_in(folder.path).items():
                if name not in accounted_for:
                    self._add_deleted(folder, f"{folder.path}/{name}", kind)
                    self._add_deleted_below(folder, f"{folder.path}/{name}")

    def _add_deleted_below(self, parent: Folder, folder: str) -> None:
        for path, kind in self._before.below(folder):
            self._add_deleted(parent, path, kind)

    def _add_deleted(self, parent: Folder, path: str, kind: Kind) -> None:
        self._add(parent, path, "deleted", Entry("", kind, inode=0, size=0, changed=0, modified=0, created=None))

    def _add(self, parent: Folder, path: str, verb: Verb, entry: Entry) -> None:
        change = Change(self._source, path, verb, entry)
        if self._work:
            change.own = self._work.owns(path, entry)
            change.input_hash = self._work.input_hash(path)
        self._report.changes.append(change)
        self._changes += 1
        if parent.tree:
            self._tree_changes[parent.tree] += 1

    def _note(self, what: str, why: str) -> None:
        self._report.note(self._source.describe(what), why)
