"""Following a job to its end."""

from __future__ import annotations

import dataclasses
import logging
import time

from kubernetes.client import ApiClient, ApiException
from urllib3.exceptions import HTTPError

from . import cluster, history
from .jobs import Job

log = logging.getLogger(__name__)


def wait(job: Job, *, timeout: float | None = None, client: ApiClient | None = None) -> Job:
    """Returns the job once it has finished, well or badly. Raises TimeoutError after `timeout` seconds."""
    client, began = cluster.connect(client), time.monotonic()
    while not job.finished:
        waited = time.monotonic() - began
        if timeout is not None and waited > timeout:
            raise TimeoutError(f"job {job.name} has not finished: {job.status.get('message', 'it is running')}")
        time.sleep(min(0.05 + waited / 8, 2))
        try:
            now = history.existing(client, job.namespace, job.name)
            job = now if now and job.uid in (None, now.uid) else _after_deletion(client, job)
        except (ApiException, HTTPError) as error:
            if getattr(error, "status", None) in (401, 403, 404):
                raise
            log.warning("cannot read job %s, and will try again: %s", job.name, error)
    return job


def _after_deletion(client: ApiClient, job: Job) -> Job:
    """Asks history how a deleted job ended. The controller is given a few seconds to hear of the deletion too."""
    for _ in range(20):
        runs = history.runs(job.name, namespace=job.namespace, client=client)
        recorded = next((run for run in runs if run.name == job.name and job.uid in (None, run.uid)), None)
        if recorded is None:
            break
        if recorded.finished:
            return recorded
        time.sleep(0.25)
    status = {key: value for key, value in job.status.items() if key != "reason"}
    return dataclasses.replace(job, status=status | {"phase": "Failed", "message": "the job was deleted"})
