"""Requests to the access API."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode

from kubernetes.client import ApiClient, ApiException

from .cluster import DEADLINE_SECONDS

SILENCE_SECONDS = 90
CHUNK_BYTES = 256 * 1024


class TransferError(Exception):
    """A file could not be moved. Trying again is safe."""


def request(
    client: ApiClient,
    method: str,
    path: Sequence[str],
    *,
    query: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = SILENCE_SECONDS,
    **options: Any,
) -> Any:
    """The generated client would hold a whole body in memory, so this goes to its connection pool.

    `path` begins with the namespace.
    """
    credentials = {entry["key"]: entry["value"] for entry in client.configuration.auth_settings().values()}
    place = "/".join(quote(part, safe="") for part in path) + (f"?{urlencode(query)}" if query else "")
    return client.rest_client.pool_manager.request(
        method,
        f"{client.configuration.host}/apis/access.sandpool.dev/v1alpha1/namespaces/{place}",
        headers={**client.default_headers, **credentials, **(headers or {})},
        timeout=timeout,
        **options,
    )


def ask(client: ApiClient, method: str, path: Sequence[str], query: Mapping[str, str] | None = None) -> Any:
    """Returns the answer's JSON. A refusal is an ApiException, as it is from Kubernetes's own client."""
    response = request(client, method, path, query=query, timeout=DEADLINE_SECONDS, body=b"" if method == "POST" else None)
    if response.status >= 300:
        raise ApiException(response.status, message_in(response.data))
    return json.loads(response.data)


def message_in(refusal: bytes) -> str:
    """Kubernetes and sandpool refuse with a Status, but a proxy on the way may send anything."""
    try:
        return str(json.loads(refusal)["message"])
    except (ValueError, LookupError, TypeError):
        return refusal[:4096].decode(errors="replace").strip()


def is_passing(status: int) -> bool:
    """Whether a refusal is worth another try."""
    return status in (429, 500) or status >= 502
