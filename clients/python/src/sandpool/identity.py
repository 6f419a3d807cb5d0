"""The analysisId that `once` derives. It is the command line's, so that neither repeats what the other has run."""

from __future__ import annotations

import hashlib
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from kubernetes.client import ApiClient

from . import access

# The command line writes these fields even if they are false or empty, and leaves out any other that is.
ALWAYS_WRITTEN = ("keep", "start", "stop")
# How long the controller is given to read the template of a pool that is new or has changed.
TEMPLATE_SECONDS = 20


def analysis_id(namespace: str, spec: Mapping[str, Any], fingerprints: Sequence[str]) -> str:
    """`spec` must have the defaults that Kubernetes fills in."""
    # A hold changes nothing of what a stage does.
    work = [_written({key: value for key, value in stage.items() if key != "hold"}) for stage in spec["stages"]]
    identity = [namespace, spec["sample"], work, fingerprints]
    text = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return str(uuid.UUID(hashlib.sha256(text.encode()).hexdigest()[:32]))


def fingerprints_of(client: ApiClient, namespace: str, pools: Sequence[str]) -> list[str]:
    """The access API is asked, since a user who is bound to one namespace has no right to read pools."""
    deadline = time.monotonic() + TEMPLATE_SECONDS
    while True:
        usable = {item["pool"]: item["templates"] for item in access.ask(client, "GET", (namespace, "usablepools"))["items"]}
        unread = [pool for pool in pools if not usable.get(pool)]
        if not unread:
            return [template["fingerprint"] for pool in pools for template in usable[pool]]
        if time.monotonic() > deadline:
            pool = f'pool "{unread[0]}" whose latest spec and template the controller has read'
            raise ValueError(f"this namespace has no {pool}; see sandpool status")
        time.sleep(0.25)


def _written(value: Any, parent: str = "") -> Any:
    if isinstance(value, list):
        return [_written(item) for item in value]
    if isinstance(value, dict):
        return {key: _written(item, key) for key, item in value.items() if not _is_left_out(parent, key, item)}
    return value


def _is_left_out(parent: str, key: str, value: Any) -> bool:
    if key in ALWAYS_WRITTEN or (parent, key) == ("gateway", "outputs"):
        return False
    return value is False or value == [] or (key, value) == ("stdin", "")
