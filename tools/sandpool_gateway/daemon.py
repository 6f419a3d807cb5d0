"""Runs a piece of work in the background, and saves its findings as it goes."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from . import folder, limits
from .findings import Findings

READY = b"ready"
# A daemon looks this often for the request to stop.
STEP_SECONDS = 0.2


class CannotStart(Exception):
    pass


class Work(Protocol):
    def step(self, seconds: float) -> object:
        """Does a little of the work, or waits at most `seconds` for some."""

    def finish(self) -> None:
        """Deals with what has already arrived."""


def launch(name: str, prepare: Callable[[Findings], Work]) -> None:
    """Returns once `prepare` has succeeded in a new process."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        _be_daemon(name, prepare, writing)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if answer != READY:
        raise CannotStart(f"the {name} could not start: {answer.decode() or f'see {folder.LOG}'}")
    folder.write(folder.pid_of(name), str(pid))


def end(name: str) -> None:
    """Asks a daemon to finish, and kills it if that takes too long."""
    try:
        process = os.pidfd_open(int(folder.read(folder.pid_of(name)) or ""))
    except (ProcessLookupError, ValueError):
        return
    try:
        for request in (signal.SIGTERM, signal.SIGKILL):
            signal.pidfd_send_signal(process, request)
            if select.select([process], [], [], limits.STOP_SECONDS)[0]:
                break
    except ProcessLookupError:
        pass
    finally:
        os.close(process)


def _be_daemon(name: str, prepare: Callable[[Findings], Work], parent: int) -> NoReturn:
    try:
        _detach()
        stopping = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        findings = Findings()
        with open(parent, "wb") as pipe:
            try:
                work = prepare(findings)
            except (CannotStart, OSError) as error:
                pipe.write(str(error).encode())
                raise
            pipe.write(READY)
        _run(work, findings, folder.findings_of(name), stopping)
    except Exception as error:  # noqa: BLE001 - `stop` reports the death, and the log has its cause.
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        # The frames above this one are the parent's, and must not run twice.
        os._exit(0)


def _detach() -> None:
    os.setsid()
    log = os.open(folder.LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def _run(work: Work, findings: Findings, path: str, stopping: threading.Event) -> None:
    next_save = 0.0
    while not stopping.is_set():
        work.step(STEP_SECONDS)
        if findings.has_news and time.monotonic() >= next_save:
            findings.save(path)
            next_save = time.monotonic() + limits.SAVE_SECONDS
    work.finish()
    findings.save(path, is_final=True)
