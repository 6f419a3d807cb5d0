"""A job, and the outputs that it lists."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

REPORT = "report"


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
    """A job as it was when it was read, or its run from history."""

    namespace: str
    name: str
    status: Mapping[str, Any]
    spec: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    """History keeps no spec."""
    uid: str | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, resource: Mapping[str, Any]) -> Job:
        """Takes an AnalysisJob as Kubernetes gives it."""
        metadata = resource["metadata"]
        return cls(metadata["namespace"], metadata["name"], resource.get("status", {}), resource["spec"], metadata["uid"])

    @property
    def run(self) -> Mapping[str, Any]:
        """The status, with what history adds to it: `attempt`, `profile`, `sample` and each stage's `pool`."""
        if self.spec is None:
            return self.status
        shown = {stage["name"]: stage for stage in self.status.get("stages", [])}
        stages = [{**shown.get(stage["name"], {}), **_outline(stage)} for stage in self.spec["stages"]]
        identity = {key: self.spec[key] for key in ("attempt", "profile", "sample") if key in self.spec}
        return {**self.status, **identity, "stages": stages}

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


def _outline(stage: Mapping[str, Any]) -> dict[str, Any]:
    has_report = any(output["name"] == REPORT for output in stage.get("outputs", []))
    return {
        "name": stage["name"],
        "pool": stage["pool"],
        "detonates": "detonate" in stage,
        "examines": has_report and bool(stage.get("disks")),
    }
