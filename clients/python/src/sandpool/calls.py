"""One call in a job's VM, repeated under one id until there is an answer. docs/exec.md has the protocol."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import logging
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

from kubernetes.client import ApiClient
from urllib3.exceptions import HTTPError

from . import access
from .access import CHUNK_BYTES, SILENCE_SECONDS, TransferError
from .faults import CallError, Unavailable

# With the pauses between them, the retries outlast a controller's restart.
MAX_RETRIES = 12
LONGEST_CALL = 4 << 20
MEMORY_BYTES = 4 << 20
# The answer begins only once the guest has taken all of the input, of which the proxies on the way hold megabytes.
INPUT_SILENCE_SECONDS = 300
# A timeout is kept by the guest, which may hang or have its timer killed.
GRACE_SECONDS = 120
log = logging.getLogger(__name__)

Input = bytes | bytearray | memoryview | str | IO[bytes]


@dataclass(frozen=True)
class Target:
    """The stage and the uid are fixed, so that a retry cannot run the command again in another VM."""

    client: ApiClient
    namespace: str
    job: str
    stage: str
    uid: str
    check: Callable[[], None]
    """Raises an error if the call is not worth going on with."""


@dataclass(frozen=True)
class Answer:
    end: Mapping[str, Any]
    """The last line, which has `exit` or `error`."""
    stdout: IO[bytes]
    stderr: IO[bytes]


def call(target: Target, fields: Mapping[str, Any], given: Input | None = None) -> Answer:
    """The caller must close the answer's files."""
    wanted = {"id": str(uuid.uuid4())} | {key: value for key, value in fields.items() if value is not None}
    line = json.dumps(wanted, ensure_ascii=False).encode() + b"\n"
    if len(line) >= LONGEST_CALL:
        raise ValueError(f"a call may take {LONGEST_CALL} bytes as JSON; send long texts as its input")
    with _repeatable(given) as (file, start, size):
        failures = 0
        while True:
            target.check()
            file.seek(start)
            try:
                return _try(target, _body(line, file, size), len(line) + size, size > 0, fields.get("timeoutSeconds"))
            except (Unavailable, HTTPError) as error:
                if failures == MAX_RETRIES:
                    raise Unavailable(f"giving up, though the call may have been carried out: {error}") from error
                if failures == 0:
                    log.warning("a call in %s has failed, and will be tried again: %s", target.job, error)
            time.sleep(min(0.05 * 2**failures, 3))
            failures += 1


@contextlib.contextmanager
def _repeatable(given: Input | None) -> Iterator[tuple[IO[bytes], int, int]]:
    """Gives the input as a file that a retry can read again, with its start and its size."""
    if given is None or isinstance(given, str | bytes | bytearray | memoryview):
        content = given.encode() if isinstance(given, str) else bytes(given or b"")
        yield io.BytesIO(content), 0, len(content)
        return
    if not hasattr(given, "read") or not isinstance(given.read(0), bytes):
        raise TypeError(f"the input must be bytes, a string or a file in binary mode, not {type(given).__name__}")
    start = size = 0
    with contextlib.suppress(OSError, AttributeError):
        if given.seekable():
            start = given.tell()
            given.seek(0, io.SEEK_END)
            size = given.tell() - start
    if size > 0:
        yield given, start, size
        return
    # A pipe can be read only once, and the files of /proc claim to be empty.
    with _spool() as copy:
        shutil.copyfileobj(given, copy)
        yield copy, 0, copy.tell()


def _body(line: bytes, file: IO[bytes], size: int) -> Iterator[bytes]:
    yield line
    while size > 0:
        try:
            chunk = file.read(min(size, CHUNK_BYTES))
        except OSError as error:
            # urllib3 would take an OSError for the network's.
            raise TransferError(f"cannot read the input: {error}") from error
        if not chunk:
            raise TransferError("the input became shorter while it was being sent")
        size -= len(chunk)
        yield chunk


def _try(target: Target, body: Iterator[bytes], length: int, has_input: bool, timeout: int | None) -> Answer:
    response = access.request(
        target.client,
        "POST",
        (target.namespace, "analysisjobs", target.job, "exec"),
        query={"stage": target.stage, "uid": target.uid},
        headers={"Content-Length": str(length)},
        timeout=INPUT_SILENCE_SECONDS if has_input else SILENCE_SECONDS,
        body=body,
        preload_content=False,
        retries=False,
    )
    with contextlib.closing(response), contextlib.ExitStack() as unwanted:
        streams = {name: unwanted.enter_context(_spool()) for name in ("stdout", "stderr")}
        if response.status == 200:
            end = _receive(target, _lines(response), streams, timeout)
        else:
            end = _refusal(target, response.status, access.message_in(response.read(4096)))
        if end.get("error", {}).get("kind") == "Unavailable":
            raise Unavailable(end["error"]["message"])
        for stream in streams.values():
            stream.seek(0)
        unwanted.pop_all()
        return Answer(end, **streams)


def _refusal(target: Target, status: int, message: str) -> Mapping[str, Any]:
    """Returns the last line that an answer would have had for the same cause."""
    if status == 400:
        raise ValueError(message)
    if status == 403:
        # A PermissionError would pass for the guest's.
        raise CallError(f"this needs the role sandpool-exec: {message}")
    # Kubernetes too answers 404, if the access API is not installed, but it does not name the job.
    if status == 410 or (status == 404 and target.job in message):
        return {"error": {"kind": "LeaseEnded", "message": message}}
    kind = "TooLarge" if status == 413 else "Unavailable" if access.is_passing(status) else "Failed"
    return {"error": {"kind": kind, "message": f"Kubernetes answered {status}: {message}"}}


def _receive(
    target: Target, lines: Iterator[bytes], streams: Mapping[str, IO[bytes]], timeout: int | None
) -> Mapping[str, Any]:
    heard_at = time.monotonic()
    for line in lines:
        if not line:
            target.check()
            if timeout is not None and time.monotonic() > heard_at + timeout + GRACE_SECONDS:
                raise TimeoutError(f"the guest has not ended the command after its {timeout} s, so it may still run")
            continue
        heard_at = time.monotonic()
        try:
            event: dict[str, Any] = json.loads(line)
            for name in streams.keys() & event.keys():
                streams[name].write(base64.b64decode(event[name]))
        except ValueError as error:
            raise Unavailable(f"the answer is garbled: {error}") from error
        if "exit" in event or "error" in event:
            # Only a connection whose answer has been read to its end can be used again.
            with contextlib.suppress(HTTPError):
                next(lines, None)
            return event
    raise Unavailable("the answer broke off")


def _lines(response: Any) -> Iterator[bytes]:
    begun: list[bytes] = []
    for chunk in response.stream(CHUNK_BYTES):
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*begun, end])
            begun.clear()
        begun.append(rest)


def _spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(MEMORY_BYTES)
