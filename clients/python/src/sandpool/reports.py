"""A run's report of what its sample did. docs/report.md has the format."""

from __future__ import annotations

from typing import Any

from kubernetes.client import ApiClient

from . import cluster
from .files import fetch_json
from .jobs import REPORT, File, Job

VERSION = 1
MOST_BYTES = 16 << 20


def report(job: Job, *, client: ApiClient | None = None) -> dict[str, Any]:
    """Raises LookupError if the job has no report, and ValueError if it cannot be read. A sample chose much of its text."""
    file = _find(job)
    title = f"{file.stage}/{file.name}"
    if file.truncated:
        raise ValueError(f"{title} is not whole")
    if file.size > MOST_BYTES:
        raise ValueError(f"{title} is larger than a report can be; use download")
    content = fetch_json(cluster.connect(client), job.namespace, file.sha256, title)
    if not isinstance(content, dict) or not isinstance(content.get("version"), int):
        raise ValueError(f"{title} has no version, so it is not from sandpool-examine")  # noqa: TRY004
    if content["version"] != VERSION:
        raise ValueError(f"{title} has version {content['version']}, and this package reads {VERSION}; use a newer one")
    return content


def _find(job: Job) -> File:
    examining = [stage for stage in job.run.get("stages", []) if stage.get("examines")]
    if not examining:
        raise LookupError("there is no report: no stage has disks and an output named report; see examples/profiles.yaml")
    stage = examining[-1]
    for file in job.files:
        if (file.stage, file.name) == (stage["name"], REPORT):
            return file
    if not job.finished:
        why = "has not made it yet"
    elif stage.get("phase") in (None, "Skipped"):
        why = "did not run"
    else:
        why = "did not make it" + (f" ({stage['reason']})" if "reason" in stage else "")
    raise LookupError(f"there is no report: stage {stage['name']} {why}")
