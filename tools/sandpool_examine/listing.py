"""Reads one folder within bounds. This runs in a worker."""

from typing import NamedTuple

from . import limits
from .limits import Deadline
from .volume import Damage, Entry, Volume
from .worker import explain


class Listing(NamedTuple):
    entries: list[Entry]
    # Why these may not be all of the folder's entries.
    gap: str | None


def list_folder(volume: Volume, folder: int, since: int | None) -> Listing:
    """Lists a folder. With no `since` the folder is new, and every entry counts as a change."""
    entries: list[Entry] = []
    damage, changes = None, 0
    deadline = Deadline(limits.FOLDER_SECONDS)
    try:
        for entry in volume.entries(folder):
            if deadline.has_passed() or len(entries) == limits.FOLDER_ENTRIES:
                return Listing(entries, f"only its first {len(entries)} entries were read")
            if isinstance(entry, Damage):
                damage = damage or entry.why
                continue
            changes += since is None or entry.changed >= since
            if changes > limits.FOLDER_CHANGES:
                return Listing(entries, f"it has more than {limits.FOLDER_CHANGES} changes, and the rest was not read")
            entries.append(entry)
    except OSError as error:
        damage = explain(error)
    return Listing(entries, damage)
