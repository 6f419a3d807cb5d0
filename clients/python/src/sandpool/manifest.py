"""manifest.json, which tells whoever gets a download where its files came from. The command line writes the same."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .jobs import File, Job

NAME = "manifest.json"
VERSION = 1
OF_RUN = ("analysisId", "attempt", "profile", "phase", "reason", "message", "startTime", "completionTime")
OF_STAGE = ("name", "pool", "phase", "reason", "template", "startTime", "completionTime", "exitCode")


def save(job: Job, frames: Sequence[File], folder: Path) -> None:
    """The only file that it replaces is an earlier manifest of the same run."""
    path, manifest = folder / NAME, _of(job, frames, folder)
    if (path.exists() or path.is_symlink()) and not _is_same_run(path, manifest):
        raise FileExistsError(f"{path} is not of this run; move it away, or choose another folder")
    part = folder / f".{NAME}.{uuid.uuid4().hex}"
    try:
        with part.open("xb") as file:
            file.write(json.dumps(manifest, indent=2, sort_keys=True, ensure_ascii=False).encode() + b"\n")
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def _of(job: Job, frames: Sequence[File], folder: Path) -> dict[str, Any]:
    run = job.run
    sample, stages = run.get("sample", {}), run.get("stages", [])
    stored = [
        {
            "path": f"{file.stage}/{file.name}",
            "saved": (folder / file.stage / file.name).is_file(),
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


def _is_same_run(path: Path, later: Mapping[str, Any]) -> bool:
    """A replay counts as the run that it shows. A run that had not begun is known only by its job."""
    try:
        earlier = json.loads(path.read_bytes())
        agrees = all(earlier[key] == later[key] for key in ("version", "analysisId"))
        began = _began(earlier)
        return agrees and (began == _began(later) or (began is None and earlier["job"] == later["job"]))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _began(manifest: Mapping[str, Any]) -> Any:
    return manifest["stages"][0]["startTime"] if manifest["stages"] else None
