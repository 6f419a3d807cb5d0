"""Files to and from the store, streamed."""

from __future__ import annotations

import hashlib
import io
import json
import os
from pathlib import Path
from typing import IO, Any

from kubernetes.client import ApiClient

from . import access, cluster
from .access import CHUNK_BYTES, TransferError


def upload(path: str | os.PathLike[str], *, namespace: str | None = None, client: ApiClient | None = None) -> str:
    """Puts a file in the namespace's store unless it is there, and returns its SHA-256."""
    client, namespace = cluster.locate(client, namespace)
    with open(path, "rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        size = file.tell()
        known = _request(client, "HEAD", namespace, sha256)
        if known.status == 404 and size > int(known.headers.get("sandpool-max-file-bytes", size)):
            raise TransferError(f"{path} is larger than the store's limit; raise the chart's files.maxBytes")
        if known.status not in (200, 404):
            # Only an answer with a body says why.
            _check(_request(client, "GET", namespace, sha256)).close()
        if known.status != 200:
            file.seek(0)
            _check(_request(client, "PUT", namespace, sha256, file, {"Content-Length": str(size)})).drain_conn()
    return sha256


def fetch(client: ApiClient, namespace: str, sha256: str, target: Path) -> None:
    """Writes the file at `target`, whole or not at all. It overwrites nothing."""
    if target.exists() or target.is_symlink():
        with target.open("rb") as saved:
            if hashlib.file_digest(saved, "sha256").hexdigest() == sha256:
                return
        raise FileExistsError(f"{target} has been changed since it was saved; move it away, or choose another folder")
    part = target.with_name(target.name + ".part")
    try:
        part.unlink(missing_ok=True)
        with part.open("xb") as file:
            _copy(client, namespace, sha256, file, str(target))
        part.replace(target)
    finally:
        part.unlink(missing_ok=True)


def fetch_json(client: ApiClient, namespace: str, sha256: str, title: str) -> Any:
    content = io.BytesIO()
    _copy(client, namespace, sha256, content, title)
    try:
        return json.loads(content.getvalue())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{title} is not JSON: {error}") from None


def _copy(client: ApiClient, namespace: str, sha256: str, file: IO[bytes], title: str) -> None:
    digest = hashlib.sha256()
    for chunk in _check(_request(client, "GET", namespace, sha256)).stream(CHUNK_BYTES):
        digest.update(chunk)
        file.write(chunk)
    if digest.hexdigest() != sha256:
        raise TransferError(f"what the store sent for {title} has another hash than the job's status")


def _request(
    client: ApiClient,
    method: str,
    namespace: str,
    sha256: str,
    body: IO[bytes] | None = None,
    headers: dict[str, str] | None = None,
) -> Any:
    path = (namespace, "files", sha256, "proxy")
    return access.request(client, method, path, body=body, headers=headers, preload_content=method == "HEAD")


def _check(response: Any) -> Any:
    if response.status >= 300:
        raise TransferError(f"Kubernetes answered {response.status}: {response.read(4096).decode(errors='replace')}")
    return response
