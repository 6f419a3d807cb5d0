"""A client of sandpool.

job = sandpool.wait(sandpool.submit("invoice.exe", profile="triage", namespace="lab"))
sandpool.download(job, "out")

with sandpool.Lease("linux") as vm:
    print(vm.exec(["uname", "-a"]).stdout)
"""

from .access import TransferError
from .downloads import download
from .erasure import Traces, erase
from .faults import CallError, CommandTimeout, NoSuchUser, ResultLost, TooLarge, Unavailable
from .files import upload
from .guest import Completed, Lease
from .history import get, runs
from .jobs import File, Job
from .lease import AlreadyRan, LeaseError, LeaseLost
from .reports import report
from .submission import submit
from .waiting import wait

__all__ = [
    "AlreadyRan",
    "CallError",
    "CommandTimeout",
    "Completed",
    "File",
    "Job",
    "Lease",
    "LeaseError",
    "LeaseLost",
    "NoSuchUser",
    "ResultLost",
    "TooLarge",
    "Traces",
    "TransferError",
    "Unavailable",
    "download",
    "erase",
    "get",
    "report",
    "runs",
    "submit",
    "upload",
    "wait",
]
