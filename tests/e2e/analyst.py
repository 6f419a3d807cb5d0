"""Uses the installed package as an analyst would. python_worker.rs runs this in a folder of its own."""

import os
import unittest
from pathlib import Path

import kubernetes

import sandpool

kubernetes.config.load_kube_config()
check = unittest.TestCase()
assert (Path(sandpool.__file__).parent / "py.typed").exists()

content = os.urandom(100_000)
Path("Naïve sample.exe").write_bytes(content)
job = sandpool.wait(sandpool.submit("Naïve sample.exe", profile="echo", namespace="default"), timeout=80)
assert job.succeeded, job
with check.assertLogs("sandpool", "WARNING") as logged:
    saved = {path.name: path.read_bytes() for path in sandpool.download(job, "out")}
assert "run/none is missing: " in logged.output[0] and "run/cut was cut at its limit" in logged.output[1], logged.output
assert saved["back"] == content
assert saved["screenshots.001.png"].startswith(b"\x89PNG"), list(saved)

assert len(sandpool.download(job, "out")) == len(saved)
other = sandpool.Job(job.namespace, "other", {**job.status, "analysisId": "another"})
with check.assertRaisesRegex(FileExistsError, "the results of another run"):
    sandpool.download(other, "out")

stage = {"name": "run", "pool": "p", "timed": {"seconds": 0}}
for how, message in [
    ({"profile": "ehco"}, 'has no profile "ehco"; it has echo'),
    ({"spec": {"stages": [stage]}}, "no stage would get the file"),
]:
    with check.assertRaisesRegex(ValueError, message):
        sandpool.submit("Naïve sample.exe", namespace="default", **how)

try:
    sandpool.upload("Naïve sample.exe", namespace="sandpool")
    raise AssertionError("another namespace took the file")
except sandpool.TransferError as error:
    assert "403" in str(error), error
