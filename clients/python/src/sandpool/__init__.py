"""A client of sandpool.

kubernetes.config.load_config()
job = sandpool.wait(sandpool.submit("invoice.exe", profile="triage", namespace="lab"))
sandpool.download(job, "out")
"""

from .access import TransferError, upload
from .jobs import File, Job, download, submit, wait
from .lease import AlreadyRan, Lease, LeaseError, LeaseLost

__all__ = [
    "AlreadyRan",
    "File",
    "Job",
    "Lease",
    "LeaseError",
    "LeaseLost",
    "TransferError",
    "download",
    "submit",
    "upload",
    "wait",
]
