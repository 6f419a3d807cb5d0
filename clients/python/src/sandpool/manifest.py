"""manifest.json, which tells whoever gets a download where its files came from. The command line writes the same."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from .jobs import File, Job

NAME = "manifest.json"
VERSION = 1
OF_RUN = ("analysisId", "attempt", "profile", "phase", "reason", "message", "startTime", "completionTime")
OF_STAGE = ("name", "pool", "phase", "reason", "template", "startTime", "completionTime", "exitCode")


def save(job: Job, frames: Sequence[File], folder: Path, saved: Collection[Path]) -> Path:
    """Writes the manifest, and returns its path. The only file that it replaces is an earlier manifest of the same run."""
    manifest = _of(job, frames, {path.relative_to(folder).as_posix() for path in saved})
    # A job's name becomes a part of a path, so only its last part counts.
    for path in (folder / NAME, folder / f"{Path(job.name).name}.{NAME}"):
        if not os.path.lexists(path):
            break
        if (earlier := _files_if_same_run(path, manifest)) is not None:
            _keep_saved(manifest["files"], [file for file in earlier if (folder / file["path"]).is_file()])
            break
    else:
        raise FileExistsError(f"{path} is not of this run; move it away, or choose another folder")
    part = folder / f".{NAME}.{uuid.uuid4().hex}"
    try:
        with part.open("xb") as file:
            file.write(json.dumps(manifest, indent=2, sort_keys=True, ensure_ascii=False).encode() + b"\n")
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
    return path


def _of(job: Job, frames: Sequence[File], saved: Collection[str]) -> dict[str, Any]:
    run = job.run
    sample, stages = run.get("sample", {}), run.get("stages", [])
    stored = [
        {
            "path": f"{file.stage}/{file.name}",
            "saved": f"{file.stage}/{file.name}" in saved,
            "sha256": file.sha256,
            "bytes": file.size,
            "state": "whole" if not file.truncated else "cut" if file.incomplete is None else "incomplete",
            "cause": file.incomplete,
        }
        for file in [*job.files, *frames]
    ]
    absent = {"saved": False, "sha256": None, "bytes": None, "state": "missing"}
    missing = [
        {"path": f"{stage['name']}/{file['name']}", "cause": file["message"], **absent}
        for stage in stages
        for file in stage.get("missingFiles", [])
    ]
    return {key: run.get(key) for key in OF_RUN} | {
        "version": VERSION,
        "namespace": job.namespace,
        "job": job.name,
        "sample": {"sha256": sample.get("sha256", "").lower() or None, "name": sample.get("name")},
        "stages": [{key: stage.get(key) for key in OF_STAGE} | {"observed": stage.get("observed", [])} for stage in stages],
        "files": stored + missing,
    }


def _keep_saved(files: list[dict[str, Any]], still_there: Sequence[dict[str, Any]]) -> None:
    by_path = {file["path"]: file for file in files}
    for earlier in still_there:
        if earlier["path"] not in by_path:
            files.append(earlier)
        elif by_path[earlier["path"]]["sha256"] == earlier.get("sha256"):
            by_path[earlier["path"]]["saved"] = True
    files.sort(key=lambda file: file.get("state") == "missing")


def _files_if_same_run(path: Path, later: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Returns the files that an earlier manifest of the run lists as saved. A replay counts as the run that it shows."""
    try:
        earlier = json.loads(path.read_bytes())
        began = _began(earlier)
        # A run that had not begun is known only by its job.
        is_same_start = began == _began(later) or (began is None and earlier["job"] == later["job"])
        if is_same_start and all(earlier[key] == later[key] for key in ("version", "analysisId")):
            return [file for file in earlier["files"] if file["saved"] is True and isinstance(file["path"], str)]
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return None


def _began(manifest: Mapping[str, Any]) -> Any:
    return manifest["stages"][0]["startTime"] if manifest["stages"] else None
