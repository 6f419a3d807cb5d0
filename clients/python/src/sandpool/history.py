"""Finding runs by whatever a user knows of them. The command line chooses among them by the same rules."""

from __future__ import annotations

import logging
import re
import uuid

from kubernetes.client import ApiClient, ApiException, CustomObjectsApi

from . import access, cluster
from .cluster import DEADLINE_SECONDS, GROUP
from .jobs import Job

# A shorter start of a hash is too likely to be another sample's.
HASH = re.compile("[0-9a-f]{8,}")
ANALYSIS = re.compile("[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
log = logging.getLogger(__name__)


def runs(key: str | uuid.UUID, *, namespace: str | None = None, client: ApiClient | None = None) -> list[Job]:
    """Returns the latest 200 runs of a job's name, an analysisId or the start of a sample's SHA-256, latest first."""
    key = _plain(key)
    client, namespace = cluster.locate(client, namespace)
    query = {"job": key} | {name: key for name, form in (("sample", HASH), ("analysis", ANALYSIS)) if form.fullmatch(key)}
    found = access.ask(client, "GET", (namespace, "runs"), query)["items"]
    return [Job(run["namespace"], run["job"], run, uid=run.get("uid")) for run in found]


def get(key: str | uuid.UUID, *, namespace: str | None = None, client: ApiClient | None = None) -> Job:
    """Returns the job of that name, or else one of `runs(key)`: the latest that has finished with outputs, if any has.

    Raises LookupError if there is none, if its sample has been erased, or if more than one sample's hash begins so.
    """
    key = _plain(key)
    client, namespace = cluster.locate(client, namespace)
    if job := existing(client, namespace, key):
        return job
    found = runs(key, namespace=namespace, client=client)
    if not found:
        raise LookupError(f'namespace "{namespace}" has no job "{key}", nor a run of such a job, SHA-256 or analysisId')
    hashes = [job.status.get("sample", {}).get("sha256", "") for job in found]
    if any(sha256.startswith(key) and sha256 != hashes[0] for sha256 in hashes):
        raise LookupError(f"more than one sample's SHA-256 begins with {key}; give more of it")
    # A run that never got a VM must not hide a result.
    job = next((job for job in found if job.name == key or (job.finished and job.files)), found[0])
    if erased := erasure_of(job):
        raise LookupError(f"its sample was {erased}, with all that its runs had stored")
    log.info("%s is the run of job %s from %s, one of %d", key, job.name, job.status.get("startTime"), len(found))
    return job


def existing(client: ApiClient, namespace: str, name: str) -> Job | None:
    place = (*GROUP, namespace, "analysisjobs", name)
    try:
        return Job.of(CustomObjectsApi(client).get_namespaced_custom_object(*place, _request_timeout=DEADLINE_SECONDS))
    except ApiException as error:
        if error.status != 404:
            raise
    return None


def erasure_of(job: Job) -> str | None:
    erased = job.status.get("erased")
    return f"erased by {erased['user']} at {erased['time']}" if erased else None


def _plain(key: str | uuid.UUID) -> str:
    plain = str(key).strip().lower()
    if not re.fullmatch("[a-z0-9][-.a-z0-9]{0,252}", plain):
        raise ValueError(f"{key!r} is no job's name, analysisId or SHA-256")
    return plain
