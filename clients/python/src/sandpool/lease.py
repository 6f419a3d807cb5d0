"""Lease a VM from sandpool for the length of a `with` block.

    kubernetes.config.load_config()
    with Lease("windows", namespace="lab", analysis_id=analysis_id) as vm:
        for step in steps:
            vm.check()
            step(vm.node, vm.vmid)

It needs the chart's worker role. It imports nothing of this package, so it also works as a file of its own.
The package's own `Lease`, in guest.py, adds commands and files to this one.
"""

from __future__ import annotations

import hashlib
import logging
import threading
import time
import uuid
from types import TracebackType
from typing import Any, Self

from kubernetes.client import ApiException, CustomObjectsApi
from urllib3.exceptions import HTTPError

DEADLINE_SECONDS = 10
log = logging.getLogger(__name__)


class LeaseError(Exception):
    """`reason` is the job's, such as QueueTimeout or LeaseExpired."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason


class AlreadyRan(LeaseError):
    """This stage of this analysis and attempt has had a VM. Raise `attempt` to run it again."""


class LeaseLost(LeaseError):
    """The vmid may be another job's by now. Stop using it."""


class Lease:
    """Waits for a VM, heartbeats, and reports the block's outcome: an exception fails the job."""

    vmid: int
    node: str
    addresses: list[str]

    def __init__(
        self,
        pool: str,
        *,
        namespace: str | None = None,
        analysis_id: str | uuid.UUID | None = None,
        attempt: int = 1,
        stage: str | None = None,
        sample_sha256: str | None = None,
        sample_name: str | None = None,
        priority: int = 0,
        queue_timeout_seconds: int | None = None,
        stale_lease_seconds: int = 60,
        api: CustomObjectsApi | None = None,
    ) -> None:
        self.analysis_id = str(analysis_id or uuid.uuid4())
        self.lost = threading.Event()
        self._stage = stage or pool.replace(".", "-")
        self._api, self.namespace = self._locate(api, namespace)
        self._place = ("sandpool.dev", "v1alpha1", self.namespace, "analysisjobs")
        # A name of its own for each try: two deliveries of one task must not share a job, and so a VM.
        key = hashlib.sha256(self.analysis_id.encode()).hexdigest()[:8]
        self.name = f"{self._stage[:40]}-{key}-{uuid.uuid4().hex[:8]}"
        self._spec = {
            "analysisId": self.analysis_id,
            "attempt": attempt,
            "sample": {"sha256": sample_sha256, "name": sample_name},
            "priority": priority,
            "queueTimeoutSeconds": queue_timeout_seconds,
            "ttlSecondsAfterFinished": 3600,
            "stages": [{"name": self._stage, "pool": pool, "worker": {}, "staleLeaseSeconds": stale_lease_seconds}],
        }
        self._uid: str | None = None
        self._loss = ("", "")
        self._window = self._good_until = 0.0
        self._ended, self._cancelled = threading.Event(), threading.Event()
        self._heart = threading.Thread(target=self._heartbeat, name=f"heartbeat-{self.name}", daemon=True)

    @staticmethod
    def _locate(api: CustomObjectsApi | None, namespace: str | None) -> tuple[CustomObjectsApi, str]:
        if namespace is None:
            raise TypeError("give a namespace; only the whole package can find one")
        return api or CustomObjectsApi(), namespace

    def __enter__(self) -> Self:
        self._pause(0)
        job = {"apiVersion": "sandpool.dev/v1alpha1", "kind": "AnalysisJob", "spec": self._spec}
        job["metadata"] = {"name": self.name}
        made = self._api.create_namespaced_custom_object(*self._place, job, _request_timeout=DEADLINE_SECONDS)
        try:
            status = self._await_hand_over()
        except BaseException:
            self._finish("failed")
            raise
        stage = status["stages"][0]
        self.vmid, self.node, self._uid = status["vmid"], status["node"], made["metadata"]["uid"]
        self.addresses = [address["ip"] for address in stage.get("addresses", [])]
        self._window = stage["staleLeaseSeconds"]
        self._good_until = time.monotonic() + self._window
        self._heart.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._ended.set()
        self._heart.join()
        doubtful = self.lost.is_set() or time.monotonic() > self._good_until
        self._notice(self._finish("failed" if kind or doubtful else "succeeded"))
        if kind is None and (doubtful or self.lost.is_set()):
            self.check()

    def check(self) -> None:
        """Raises LeaseLost unless the VM is still ours. Call it before each thing that you do to the VM."""
        if not self.lost.is_set() and time.monotonic() > self._good_until:
            self._lose("LeaseExpired", f"no heartbeat has reached Kubernetes for {self._window} seconds")
        if self.lost.is_set():
            raise LeaseLost(*self._loss)

    def cancel(self) -> None:
        """Has another thread that waits for the VM give up, with a LeaseError. A VM that it has got already is kept."""
        self._cancelled.set()

    def _pause(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise LeaseError("Cancelled", "the wait for a VM was cancelled")

    def _await_hand_over(self) -> dict[str, Any]:
        began = time.monotonic()
        while True:
            self._pause(min(0.05 + (time.monotonic() - began) / 8, 2))
            status = self._status(self._api.get_namespaced_custom_object, final=(401, 403)) or {}
            if status.get("phase") == "Running":
                return status
            if any(stage.get("replayed") for stage in status.get("stages", [])):
                raise AlreadyRan(status.get("reason", "Succeeded"), status.get("message", "it succeeded"))
            if status.get("phase") in ("Succeeded", "Failed"):
                raise LeaseError(status.get("reason", "Succeeded"), status.get("message", "someone else has ended the stage"))

    def _heartbeat(self) -> None:
        while not self.lost.is_set():
            sent_at = time.monotonic()
            status = self._annotate("sandpool.dev/heartbeat", uuid.uuid4().hex)
            self._notice(status)
            if status and status.get("phase") == "Succeeded":
                self._lose("Succeeded", "someone else has ended the stage")
            elif status is not None:
                self._good_until = sent_at + self._window
            elif time.monotonic() > self._good_until:
                self._lose("LeaseExpired", f"no heartbeat has reached Kubernetes for {self._window} seconds")
            if self._ended.wait(min(self._window / 5, 5)):
                return

    def _finish(self, outcome: str) -> dict[str, Any] | None:
        for pause in (0, 1, 2, 4):
            time.sleep(pause)
            if (status := self._annotate(f"finish.sandpool.dev/{self._stage}", outcome)) is not None:
                return status
        log.warning("cannot report the outcome of %s, so its lease will go stale", self.name)
        return None

    def _notice(self, status: dict[str, Any] | None) -> None:
        if status and status.get("phase") == "Failed":
            self._lose(status["reason"], status["message"])

    def _lose(self, reason: str, message: str) -> None:
        if not self.lost.is_set():
            self._loss = (reason, message)
            self.lost.set()

    def _annotate(self, key: str, value: str) -> dict[str, Any] | None:
        return self._status(self._api.patch_namespaced_custom_object, {"metadata": {"annotations": {key: value}}})

    def _status(self, request: Any, *body: dict[str, Any], final: tuple[int, ...] = ()) -> dict[str, Any] | None:
        """The job's status after the request, or None if that is worth another try. A `final` refusal is raised."""
        try:
            status: dict[str, Any] = request(*self._place, self.name, *body, _request_timeout=DEADLINE_SECONDS)["status"]
            return status
        except ApiException as error:
            if error.status in final:
                raise
            if error.status == 404:
                return {"phase": "Failed", "reason": "LeaseReleased", "message": "the job was deleted"}
            log.warning("Kubernetes answered %s about %s", error.status, self.name)
        except HTTPError as error:
            log.warning("cannot reach Kubernetes about %s: %s", self.name, error)
        return None
