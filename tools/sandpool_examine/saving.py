"""Saves the content of changed files as changed/SHA256."""

import contextlib
import hashlib
import os

from . import limits
from .limits import Deadline, Limits
from .report import Change, Report
from .volume import Entry, Volume
from .worker import Unreadable

FOLDER = "changed"
# A file gets its name only once it is whole. Until then it is outside the folder, which is an output.
UNFINISHED = "changed.part"


def save_changes(report: Report, bounds: Limits, deadline: Deadline) -> None:
    wanted = [change for change in report.listed() if change.has_content() and not change.own]
    room, count, from_floods = bounds.saved_bytes, 0, 0
    for change in sorted(wanted, key=_cost):
        size, is_in_flood = change.entry.size, change.crowd >= limits.FOLDER_CHANGES
        try:
            if _is_unchanged_input(change, deadline):
                change.own, change.sha256 = True, change.input_hash
                continue
            if size > bounds.file_bytes:
                raise Unreadable(f"it is larger than {bounds.file_bytes} bytes")
            if size > room:
                raise Unreadable(f"at most {bounds.saved_bytes} bytes are saved in all")
            if count == limits.SAVED_FILES:
                raise Unreadable(f"at most {limits.SAVED_FILES} files are saved")
            if is_in_flood and from_floods == limits.SAVED_FROM_FLOODS:
                raise Unreadable(f"it is one of a flood of files, of which {from_floods} are saved")
            change.sha256, change.saved = change.source.worker.call(deadline, _save, change.entry), True
            room, count, from_floods = room - size, count + 1, from_floods + is_in_flood
        except Unreadable as error:
            report.note(change.source.describe(f"the content of {change.path}"), str(error))
    with contextlib.suppress(FileNotFoundError):
        os.remove(UNFINISHED)


def _cost(change: Change) -> int:
    """Orders files so that neither a few large ones nor a crowd of small ones can keep a lone small one out."""
    return (change.entry.size + 4096) * change.crowd


def _is_unchanged_input(change: Change, deadline: Deadline) -> bool:
    """An input has a new change time once it has been given to the sample's user, so only its hash can tell."""
    if change.input_hash is None or change.entry.size > limits.INPUT_BYTES:
        return False
    return change.source.worker.call(deadline, _hash, change.entry) == change.input_hash


def _hash(volume: Volume, entry: Entry) -> str:
    digest = hashlib.sha256()
    for piece in volume.content(entry):
        digest.update(piece)
    return digest.hexdigest()


def _save(volume: Volume, entry: Entry) -> str:
    digest = hashlib.sha256()
    with open(UNFINISHED, "wb") as copy:
        for piece in volume.content(entry):
            digest.update(piece)
            copy.write(piece)
    os.replace(UNFINISHED, f"{FOLDER}/{digest.hexdigest()}")
    return digest.hexdigest()
