"""Submitting a file, waiting for its job, and downloading the outputs."""

from __future__ import annotations

import json
import logging
import os
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubernetes.client import ApiClient, ApiException, CustomObjectsApi
from urllib3.exceptions import HTTPError

from .access import TransferError, fetch, upload

GROUP = ("sandpool.dev", "v1alpha1")
DEADLINE_SECONDS = 10
SCREENSHOTS = "screenshots"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class File:
    """An output. It comes from a guest that ran malware."""

    stage: str
    name: str
    sha256: str
    size: int
    truncated: bool


@dataclass(frozen=True)
class Job:
    """A job as it was when it was read."""

    namespace: str
    name: str
    status: Mapping[str, Any]

    @property
    def finished(self) -> bool:
        return self.status.get("phase") in ("Succeeded", "Failed")

    @property
    def succeeded(self) -> bool:
        return self.status.get("phase") == "Succeeded"

    @property
    def files(self) -> list[File]:
        return [
            File(stage["name"], file["name"], file["sha256"], file["bytes"], file["truncated"])
            for stage in self.status.get("stages", [])
            for file in stage.get("files", [])
        ]


def submit(
    path: str | os.PathLike[str],
    *,
    namespace: str,
    profile: str | None = None,
    spec: Mapping[str, Any] | None = None,
    analysis_id: str | uuid.UUID | None = None,
    client: ApiClient | None = None,
) -> Job:
    """Uploads the file and makes a job for it, from an AnalysisProfile or from a job's `spec`."""
    if (profile is None) == (spec is None):
        raise ValueError("give either profile or spec")
    api = CustomObjectsApi(client)
    if spec is None:
        place = (*GROUP, namespace, "analysisprofiles", profile)
        spec = api.get_namespaced_custom_object(*place, _request_timeout=DEADLINE_SECONDS)["spec"]
    wanted = {key: value for key, value in spec.items() if key != "description"}
    name = os.fsencode(Path(path).name).decode(errors="replace")
    wanted["sample"] = {"name": name, "sha256": upload(path, namespace=namespace, client=api.api_client)}
    if analysis_id is not None:
        wanted["analysisId"] = str(analysis_id)
    stem = "-".join(re.findall("[a-z0-9]+", name.lower()[:40])) or "sample"
    job = {"apiVersion": "/".join(GROUP), "kind": "AnalysisJob", "metadata": {"generateName": f"{stem}-"}, "spec": wanted}
    made = api.create_namespaced_custom_object(*GROUP, namespace, "analysisjobs", job, _request_timeout=DEADLINE_SECONDS)
    return Job(namespace, made["metadata"]["name"], made.get("status", {}))


def wait(job: Job, *, timeout: float | None = None, client: ApiClient | None = None) -> Job:
    """Returns the job once it has finished, well or badly. Raises TimeoutError after `timeout` seconds."""
    api, began = CustomObjectsApi(client), time.monotonic()
    while not job.finished:
        waited = time.monotonic() - began
        if timeout is not None and waited > timeout:
            raise TimeoutError(f"job {job.name} has not finished: {job.status.get('message', 'it is running')}")
        time.sleep(min(0.05 + waited / 8, 2))
        try:
            place = (*GROUP, job.namespace, "analysisjobs", job.name)
            status = api.get_namespaced_custom_object(*place, _request_timeout=DEADLINE_SECONDS)["status"]
            job = Job(job.namespace, job.name, status)
        except (ApiException, HTTPError) as error:
            if getattr(error, "status", None) in (401, 403, 404):
                raise
            log.warning("cannot read job %s, and will try again: %s", job.name, error)
    return job


def download(job: Job, folder: str | os.PathLike[str], *, client: ApiClient | None = None) -> list[Path]:
    """Saves each output as `folder/STAGE/NAME`, with the frames of its screenshots, and returns the paths.

    Every hash is checked.
    """
    client, saved = client or ApiClient(), []
    for file in job.files:
        target = Path(folder, file.stage, file.name)
        is_plain = all(re.fullmatch("[a-z0-9][-a-z0-9]*", name) for name in (file.stage, file.name))
        if not is_plain or target.parent.is_symlink():
            raise TransferError(f"{str(target)!r} could lead out of the folder; choose another")
        target.parent.mkdir(parents=True, exist_ok=True)
        fetch(client, job.namespace, file.sha256, target)
        saved.append(target)
        if file.name == SCREENSHOTS:
            for number, frame in enumerate(json.loads(target.read_bytes())["frames"], 1):
                saved.append(target.with_name(f"{SCREENSHOTS}.{number:03}.png"))
                fetch(client, job.namespace, frame["sha256"], saved[-1])
    return saved
