"""Saving a job's outputs on this machine. Nothing is overwritten, and no folder gets the results of two runs."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from pathlib import Path

from kubernetes.client import ApiClient

from . import cluster, manifest
from .access import TransferError
from .files import fetch, fetch_json
from .jobs import File, Job
from .text import printable

SCREENSHOTS = "screenshots"
MOST_FRAMES = 200
# The file in each stage's folder that says which run it is of. The command line reads and writes it too.
LABEL = ".sandpool-run"
CURE = "move it away, or choose another folder"
log = logging.getLogger(__name__)


def download(job: Job, folder: str | os.PathLike[str], *, client: ApiClient | None = None) -> list[Path]:
    """Saves each output as `folder/STAGE/NAME`, with the frames of its screenshots, and returns their paths.

    `folder/manifest.json` says where they came from. Every hash is checked, and each of the job's `gaps` is logged as
    a warning. Nothing is overwritten: it raises FileExistsError if the folder has the results of another run.
    """
    client, folder = cluster.connect(client), Path(folder)
    for gap in job.gaps + ([] if job.finished else ["it has not finished, so more may come"]):
        log.warning("%s: %s", job.name, printable(gap))
    label = _check_folder(job, folder)
    # One file that cannot be had must not cost the user the others.
    failures: list[Exception] = []
    files, frames = [], []
    for file in job.files:
        try:
            own_frames = _frames(client, job, file) if file.name == SCREENSHOTS else []
        except (TransferError, ValueError) as error:
            own_frames = []
            failures.append(error)
        files += [file, *own_frames]
        frames += own_frames
    folder.mkdir(parents=True, exist_ok=True)
    # It is written first too, so that a download which is broken off says what it lacks.
    saved: list[Path] = []
    written = manifest.save(job, frames, folder, saved)
    if written.name != manifest.NAME:
        log.warning("%s is not of this run, so the manifest is %s", manifest.NAME, written)
    for file in job.files:
        _claim(folder / file.stage, label)
    try:
        for file in files:
            target = folder / file.stage / file.name
            try:
                fetch(client, job.namespace, file.sha256, target)
                saved.append(target)
            except (TransferError, FileExistsError) as error:
                failures.append(error)
    finally:
        manifest.save(job, frames, folder, saved)
    if failures:
        raise failures[0]
    return saved


def _frames(client: ApiClient, job: Job, index: File) -> list[File]:
    frames = fetch_json(client, job.namespace, index.sha256, f"{index.stage}/{index.name}")["frames"]
    return [
        File(index.stage, f"{SCREENSHOTS}.{number:03}.png", frame["sha256"], frame["bytes"], truncated=False)
        for number, frame in enumerate(frames[:MOST_FRAMES], 1)
    ]


def _check_folder(job: Job, folder: Path) -> bytes:
    """Returns the label of the job's run, unless the folder has another's. A replay counts as the run that it shows."""
    for file in job.files:
        own = folder / file.stage
        if own.is_symlink() or not all(re.fullmatch("[a-z0-9][-a-z0-9]*", name) for name in (file.stage, file.name)):
            raise TransferError(f"{str(own / file.name)!r} could lead out of the folder; choose another")
    first = (job.status.get("stages") or [{}])[0]
    label = f"{job.status.get('analysisId', '')} {first.get('startTime', '')}\n".encode()
    for other in folder.glob(f"*/{LABEL}"):
        if other.read_bytes() != label:
            raise FileExistsError(f"{other.parent} has the results of another run; {CURE}")
    return label


def _claim(own: Path, label: bytes) -> None:
    """Makes a stage's folder this run's."""
    own.mkdir(exist_ok=True)
    if not any(own.iterdir()):
        # Of two programs that race for the folder, only one can create the label.
        with contextlib.suppress(FileExistsError), (own / LABEL).open("xb") as new:
            new.write(label)
    if not (own / LABEL).is_file() or (own / LABEL).read_bytes() != label:
        raise FileExistsError(f"{own} has files that are not of this run; {CURE}")
