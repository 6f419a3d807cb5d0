"""Uses the installed package as an analyst would. python_worker.rs runs this in a folder of its own."""

import os
from pathlib import Path

import kubernetes

import sandpool
import sandpool_lease

kubernetes.config.load_kube_config()
assert sandpool_lease.Lease is sandpool.Lease
assert (Path(sandpool.__file__).parent / "py.typed").exists()

content = os.urandom(100_000)
Path("Naïve sample.exe").write_bytes(content)
job = sandpool.wait(sandpool.submit("Naïve sample.exe", profile="echo", namespace="default"), timeout=80)
assert job.succeeded, job
saved = {path.name: path.read_bytes() for path in sandpool.download(job, "out")}
assert saved["back"] == content
assert saved["screenshots.001.png"].startswith(b"\x89PNG"), list(saved)

try:
    sandpool.upload("Naïve sample.exe", namespace="sandpool")
    raise AssertionError("another namespace took the file")
except sandpool.TransferError as error:
    assert "403" in str(error), error
