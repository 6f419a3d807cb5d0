"""Submitting a file, waiting for its job, and downloading the outputs."""

from __future__ import annotations

import contextlib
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
# The file in each stage's folder that says which run it is of. The command line reads and writes it too.
LABEL = ".sandpool-run"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class File:
    """An output. It comes from a guest that ran malware."""

    stage: str
    name: str
    sha256: str
    size: int
    truncated: bool
    """It is not whole. It was cut at its limit, unless `incomplete` gives another cause."""
    incomplete: str | None = None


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
            File(stage["name"], file["name"], file["sha256"], file["bytes"], file["truncated"], file.get("incomplete"))
            for stage in self.status.get("stages", [])
            for file in stage.get("files", [])
        ]

    @property
    def gaps(self) -> list[str]:
        """A sentence for each output that is missing or not whole."""
        missing = [
            f"{stage['name']}/{file['name']} is missing: {file['message']}"
            for stage in self.status.get("stages", [])
            for file in stage.get("missingFiles", [])
        ]
        return missing + [
            f"{file.stage}/{file.name} " + (f"is incomplete: {file.incomplete}" if file.incomplete else "was cut at its limit")
            for file in self.files
            if file.truncated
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
    """Uploads the file and makes a job for it, from an AnalysisProfile or from a job's `spec`.

    Raises ValueError, before anything is uploaded, if the profile or a pool is not there, or no stage would get the file.
    """
    if (profile is None) == (spec is None):
        raise ValueError("give either profile or spec")
    api = CustomObjectsApi(client)
    if spec is None:
        spec = _profile(api, namespace, str(profile))
    _check_stages(api, spec.get("stages", []))
    wanted = {key: value for key, value in spec.items() if key != "description"}
    name = os.fsencode(Path(path).name).decode(errors="replace")
    wanted["sample"] = {"name": name, "sha256": upload(path, namespace=namespace, client=api.api_client)}
    if analysis_id is not None:
        wanted["analysisId"] = str(analysis_id)
    stem = "-".join(re.findall("[a-z0-9]+", name.lower()[:40])) or "sample"
    job = {"apiVersion": "/".join(GROUP), "kind": "AnalysisJob", "metadata": {"generateName": f"{stem}-"}, "spec": wanted}
    made = api.create_namespaced_custom_object(*GROUP, namespace, "analysisjobs", job, _request_timeout=DEADLINE_SECONDS)
    return Job(namespace, made["metadata"]["name"], made.get("status", {}))


def _profile(api: CustomObjectsApi, namespace: str, name: str) -> Mapping[str, Any]:
    place = (*GROUP, namespace, "analysisprofiles")
    try:
        return dict(api.get_namespaced_custom_object(*place, name, _request_timeout=DEADLINE_SECONDS)["spec"])
    except ApiException as error:
        if error.status != 404:
            raise
    others = _names(api.list_namespaced_custom_object(*place, _request_timeout=DEADLINE_SECONDS))
    cure = f"it has {', '.join(others)}" if others else "apply one, such as examples/profiles.yaml"
    raise ValueError(f'namespace "{namespace}" has no profile "{name}"; {cure}')


def _check_stages(api: CustomObjectsApi, stages: list[Mapping[str, Any]]) -> None:
    detonates = any(stage.get("detonate") is not None for stage in stages)
    if not detonates and not any(given.get("sample") for stage in stages for given in stage.get("inputs") or []):
        raise ValueError("no stage would get the file; give one of them inputs: [{sample: true}]")
    try:
        pools = _names(api.list_cluster_custom_object(*GROUP, "vmpools", _request_timeout=DEADLINE_SECONDS))
    except ApiException:
        # A user may have no right to see pools.
        return
    for stage in stages:
        if stage.get("pool") not in pools:
            others = f"the pools are {', '.join(pools)}" if pools else "apply a VmPool first"
            raise ValueError(f'there is no pool "{stage.get("pool")}"; {others}')


def _names(listing: Mapping[str, Any]) -> list[str]:
    return [item["metadata"]["name"] for item in listing["items"]]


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

    Every hash is checked, and each of the job's `gaps` is logged as a warning. Nothing is overwritten: it raises
    FileExistsError if the folder has the results of another run.
    """
    client, saved = client or ApiClient(), []
    for gap in job.gaps + ([] if job.finished else ["it has not finished, so more may come"]):
        log.warning("%s: %s", job.name, gap if gap.isprintable() else ascii(gap))
    for file in job.files:
        _claim(Path(folder), file, job)
    for file in job.files:
        target = Path(folder, file.stage, file.name)
        fetch(client, job.namespace, file.sha256, target)
        saved.append(target)
        if file.name == SCREENSHOTS:
            for number, frame in enumerate(json.loads(target.read_bytes())["frames"], 1):
                saved.append(target.with_name(f"{SCREENSHOTS}.{number:03}.png"))
                fetch(client, job.namespace, frame["sha256"], saved[-1])
    return saved


def _claim(folder: Path, file: File, job: Job) -> None:
    """Makes the folder of a file's stage this run's. A replay counts as the run that it shows."""
    own, cure = folder / file.stage, "move it away, or choose another folder"
    if own.is_symlink() or not all(re.fullmatch("[a-z0-9][-a-z0-9]*", name) for name in (file.stage, file.name)):
        raise TransferError(f"{str(own / file.name)!r} could lead out of the folder; choose another")
    label = f"{job.status.get('analysisId', '')} {job.status['stages'][0].get('startTime', '')}\n".encode()
    for other in folder.glob(f"*/{LABEL}"):
        if other.read_bytes() != label:
            raise FileExistsError(f"{other.parent} has the results of another run; {cure}")
    own.mkdir(parents=True, exist_ok=True)
    if not any(own.iterdir()):
        # Of two programs that race for the folder, only one can create the label.
        with contextlib.suppress(FileExistsError), (own / LABEL).open("xb") as new:
            new.write(label)
    if not (own / LABEL).is_file() or (own / LABEL).read_bytes() != label:
        raise FileExistsError(f"{own} has files that are not of this run; {cure}")
