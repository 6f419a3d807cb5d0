"""Files to and from the access API, streamed."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from kubernetes.client import ApiClient

SILENCE_SECONDS = 90
CHUNK_BYTES = 256 * 1024


class TransferError(Exception):
    """A file could not be moved. Trying again is safe."""


def upload(path: str | os.PathLike[str], *, namespace: str, client: ApiClient | None = None) -> str:
    """Puts a file in the namespace's store unless it is there, and returns its SHA-256."""
    client = client or ApiClient()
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
    part, digest = target.with_name(target.name + ".part"), hashlib.sha256()
    response = _check(_request(client, "GET", namespace, sha256))
    try:
        part.unlink(missing_ok=True)
        with part.open("xb") as file:
            for chunk in response.stream(CHUNK_BYTES):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != sha256:
            raise TransferError(f"what the store sent for {target} has another hash than the job's status")
        part.replace(target)
    finally:
        part.unlink(missing_ok=True)


def _request(
    client: ApiClient,
    method: str,
    namespace: str,
    sha256: str,
    body: IO[bytes] | None = None,
    headers: dict[str, str] | None = None,
) -> Any:
    """The generated client would hold a whole body in memory, so this goes to its connection pool."""
    credentials = {entry["key"]: entry["value"] for entry in client.configuration.auth_settings().values()}
    file = f"namespaces/{quote(namespace, safe='')}/files/{quote(sha256, safe='')}/proxy"
    return client.rest_client.pool_manager.request(
        method,
        f"{client.configuration.host}/apis/access.sandpool.dev/v1alpha1/{file}",
        body=body,
        headers={**client.default_headers, **credentials, **(headers or {})},
        preload_content=method == "HEAD",
        timeout=SILENCE_SECONDS,
    )


def _check(response: Any) -> Any:
    if response.status >= 300:
        raise TransferError(f"Kubernetes answered {response.status}: {response.read(4096).decode(errors='replace')}")
    return response
