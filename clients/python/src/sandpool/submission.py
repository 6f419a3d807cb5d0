"""Making the job that analyses a file, from a profile or from a job's spec."""

from __future__ import annotations

import copy
import logging
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kubernetes.client import ApiClient, ApiException, CustomObjectsApi
from urllib3.exceptions import HTTPError

from . import cluster, history, identity
from .cluster import DEADLINE_SECONDS, GROUP
from .files import upload
from .jobs import Job
from .text import printable

log = logging.getLogger(__name__)


def submit(
    path: str | os.PathLike[str],
    *,
    namespace: str | None = None,
    profile: str | None = None,
    spec: Mapping[str, Any] | None = None,
    analysis_id: str | uuid.UUID | None = None,
    pools: Mapping[str, str] | None = None,
    once: bool = False,
    client: ApiClient | None = None,
) -> Job:
    """Uploads the file and makes a job for it, from an AnalysisProfile or from a job's `spec`.

    `pools` has the stages and gateways that name one pool use another. With `once`, a file that has been analysed in
    this way, on these templates and under this name, shows the earlier result.

    Raises ValueError, before anything is uploaded, if the profile or a pool is not there, or no stage would get the file.
    """
    if (profile is None) == (spec is None):
        raise ValueError("give either profile or spec")
    client, namespace = cluster.locate(client, namespace)
    api = CustomObjectsApi(client)
    if spec is None:
        spec = {**_profile(api, namespace, str(profile)), "profile": profile}
    wanted = {key: copy.deepcopy(value) for key, value in spec.items() if key != "description"}
    if analysis_id is not None:
        wanted["analysisId"] = str(analysis_id)
    if once and wanted.get("analysisId"):
        raise ValueError("once derives the analysisId, so give none")
    stages = wanted.get("stages", [])
    _check_takes_sample(stages)
    _replace_pools(stages, pools or {})
    used = [user["pool"] for user in _pool_users(stages)]
    _check_pools(api, used)
    fingerprints = identity.fingerprints_of(client, namespace, used) if once else []

    name = os.fsencode(Path(path).name).decode(errors="replace")
    wanted["sample"] = {"name": name, "sha256": upload(path, namespace=namespace, client=client)}
    _tell_of_earlier_run(client, namespace, wanted["sample"])
    if once:
        # Only Kubernetes knows the defaults, which are a part of what the stages do.
        whole = _create(api, namespace, wanted, dry_run="All")["spec"]
        wanted["analysisId"] = identity.analysis_id(namespace, whole, fingerprints)
    return Job.of(_create(api, namespace, wanted))


def _create(api: CustomObjectsApi, namespace: str, spec: Mapping[str, Any], **options: str) -> Any:
    stem = "-".join(re.findall("[a-z0-9]+", spec["sample"]["name"].lower()[:40])) or "sample"
    job = {"apiVersion": "/".join(GROUP), "kind": "AnalysisJob", "metadata": {"generateName": f"{stem}-"}, "spec": spec}
    place = (*GROUP, namespace, "analysisjobs")
    return api.create_namespaced_custom_object(*place, job, _request_timeout=DEADLINE_SECONDS, **options)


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


def _check_takes_sample(stages: list[dict[str, Any]]) -> None:
    detonates = any(stage.get("detonate") is not None for stage in stages)
    if not detonates and not any(given.get("sample") for stage in stages for given in stage.get("inputs") or []):
        raise ValueError("no stage would get the file; give one of them inputs: [{sample: true}]")


def _pool_users(stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [user for stage in stages for user in (stage, stage.get("gateway")) if user is not None]


def _replace_pools(stages: list[dict[str, Any]], replacements: Mapping[str, str]) -> None:
    used = sorted({str(user.get("pool")) for user in _pool_users(stages)})
    for old in replacements:
        if old not in used:
            raise ValueError(f'no stage uses pool "{old}"; they use {", ".join(used)}')
    # Stages may share one gateway's dict, which must not be swapped and then swapped back.
    for user, old in [(user, user.get("pool", "")) for user in _pool_users(stages)]:
        user["pool"] = replacements.get(old, old)


def _check_pools(api: CustomObjectsApi, used: list[str]) -> None:
    try:
        pools = _names(api.list_cluster_custom_object(*GROUP, "vmpools", _request_timeout=DEADLINE_SECONDS))
    except ApiException:
        # A user may have no right to see pools.
        return
    for pool in used:
        if pool not in pools:
            others = f"the pools are {', '.join(pools)}" if pools else "apply a VmPool first"
            raise ValueError(f'there is no pool "{pool}"; {others}')


def _names(listing: Mapping[str, Any]) -> list[str]:
    return [item["metadata"]["name"] for item in listing["items"]]


def _tell_of_earlier_run(client: ApiClient, namespace: str, sample: Mapping[str, str]) -> None:
    try:
        runs = history.runs(sample["sha256"], namespace=namespace, client=client)
    except (ApiException, HTTPError):
        # The note is a courtesy, and a user may have no right to see history.
        return
    for run in runs:
        if erased := history.erasure_of(run):
            how = f", and was {erased}"
        elif any("startTime" in stage for stage in run.status["stages"]):
            how = f": by job {run.name} at {run.status['startTime']} ({run.status.get('reason', run.status['phase'])})"
        else:
            continue
        log.warning("%s has been analysed before%s", printable(sample["name"]), how)
        return
