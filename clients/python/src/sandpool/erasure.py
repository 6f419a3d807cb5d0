"""Removing a sample, and all that its runs have stored, from one namespace."""

from __future__ import annotations

import logging
import re
import time
from dataclasses import dataclass

from kubernetes.client import ApiClient, ApiException
from urllib3.exceptions import HTTPError

from . import access, cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Traces:
    """What a namespace has of a sample."""

    runs: int
    """The runs that have not been erased. If nothing else is left of the sample, its jobs that have no run yet."""
    stored: bool
    pending: bool
    """An erasure has yet to be carried out."""
    erased_by: str | None
    erased_at: str | None


def erase(
    sha256: str, *, namespace: str, dry_run: bool = False, timeout: float | None = 300, client: ApiClient | None = None
) -> Traces:
    """Erases the sample for good, with its jobs and their outputs, and waits until that is done. It does not ask first.

    Raises LookupError if the namespace has never had the sample, and TimeoutError after `timeout` seconds. A dry run
    only returns what there is.
    """
    sha256 = sha256.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise ValueError("give the sample's whole SHA-256, as 64 digits of hex")
    if not namespace:
        raise ValueError("name the namespace, since an erasure cannot be undone")
    client = cluster.connect(client)

    def ask(method: str) -> Traces:
        found = access.ask(client, method, (namespace, "erasures", sha256))
        erased = found.get("erased") or {}
        return Traces(found["runs"], found["stored"], found["pending"], erased.get("user"), erased.get("time"))

    traces, began = ask("GET"), time.monotonic()
    if dry_run:
        return traces
    if traces.runs or traces.stored:
        traces = ask("POST")
    while traces.pending:
        waited = time.monotonic() - began
        if timeout is not None and waited > timeout:
            raise TimeoutError("the erasure has not ended; it goes on by itself once the controller and its store work")
        time.sleep(min(0.1 + waited / 4, 2))
        try:
            traces = ask("GET")
        except (ApiException, HTTPError) as error:
            if getattr(error, "status", None) in (401, 403, 404):
                raise
            log.warning("cannot see how far the erasure is, and will try again: %s", error)
    if traces.erased_by is None:
        raise LookupError(f'namespace "{namespace}" has nothing of that sample; check the hash and the namespace')
    return traces
