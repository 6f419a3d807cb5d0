"""Commands and files in a leased VM."""

from __future__ import annotations

import math
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any

from kubernetes.client import CustomObjectsApi

from . import calls, cluster, faults, lease
from .text import printable

GuestPath = str | os.PathLike[str]


class Completed(subprocess.CompletedProcess[bytes]):
    """How a command ended. A signal gives 128 plus its number, and `truncated` says that a stream lacks its end."""

    def __init__(self, args: list[str], returncode: int, stdout: bytes, stderr: bytes, truncated: bool) -> None:
        super().__init__(args, returncode, stdout, stderr)
        self.truncated = truncated


class Lease(lease.Lease):
    """A VM for the length of a `with` block. An exception in the block fails the job.

    `exec`, `read`, `open` and `write` need the role sandpool-exec, and may be used by several threads at once. What
    they return comes from a guest that may run malware.
    """

    def exec(
        self,
        command: Sequence[GuestPath],
        *,
        input: calls.Input | None = None,
        user: str | None = None,
        cwd: GuestPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_bytes: int | None = None,
        check: bool = False,
    ) -> Completed:
        """Runs a program at most once, with no shell. `env` is added to the guest's, and `max_bytes` cuts each stream."""
        if isinstance(command, str | bytes):
            raise TypeError('a command is a list of words; for a shell, write ["sh", "-c", script]')
        words = [os.fspath(word) for word in command]
        if timeout is not None and not 0 < timeout < 2**32 - 1:
            raise ValueError("the timeout must be a positive number of seconds, or None")
        fields = {
            "command": words,
            "user": user,
            "cwd": None if cwd is None else os.fspath(cwd),
            "env": dict(env or {}),
            "timeoutSeconds": None if timeout is None else math.ceil(timeout),
            "maxBytes": max_bytes,
        }
        end, stdout, stderr = self._call(words[0] if words else "", fields, input)
        with stdout:
            completed = Completed(words, end["code"], stdout.read(), stderr, end["truncated"])
        if check:
            completed.check_returncode()
        return completed

    def read(self, path: GuestPath, *, user: str | None = None, max_bytes: int | None = None) -> bytes:
        """Returns a regular file's content. One that is longer than `max_bytes` raises TooLarge."""
        with self.open(path, user=user, max_bytes=max_bytes) as file:
            return file.read()

    def open(self, path: GuestPath, *, user: str | None = None, max_bytes: int | None = None) -> IO[bytes]:
        """Like `read`, but returns a temporary copy as a binary file, so that a large one need not fit in memory."""
        path = os.fspath(path)
        return self._call(path, {"read": path, "user": user, "maxBytes": max_bytes})[1]

    def write(self, path: GuestPath, data: calls.Input, *, user: str | None = None) -> None:
        """Replaces a file, and makes the folders on its way. A binary file is sent from its position, and text as UTF-8."""
        if data is None:
            raise TypeError('for an empty file, write b""')
        path = os.fspath(path)
        self._call(path, {"write": path, "user": user}, data)[1].close()

    def _call(
        self, subject: str, fields: Mapping[str, Any], given: calls.Input | None = None
    ) -> tuple[Mapping[str, Any], IO[bytes], bytes]:
        if self._uid is None:
            raise RuntimeError("the lease has no VM yet; use it in a `with` block")
        target = calls.Target(self._api.api_client, self.namespace, self.name, self._stage, self._uid, self._check_in_use)
        answer = calls.call(target, fields, given)
        with answer.stderr:
            stderr = answer.stderr.read()
        if "exit" in answer.end:
            return answer.end["exit"], answer.stdout, stderr
        kind, message = answer.end["error"]["kind"], answer.end["error"]["message"]
        with answer.stdout:
            if kind == "TimedOut":
                raise faults.CommandTimeout(printable(message), answer.stdout.read(), stderr)
        if kind == "LeaseEnded":
            # The job knows a more telling reason, unless its status lags.
            self._notice(self._status(self._api.get_namespaced_custom_object))
            self._lose(kind, message)
            self.check()
        raise faults.exception(kind, message, subject)

    def _check_in_use(self) -> None:
        if self._ended.is_set():
            raise lease.LeaseLost("LeaseEnded", "the `with` block has ended")
        self.check()

    @staticmethod
    def _locate(api: CustomObjectsApi | None, namespace: str | None) -> tuple[CustomObjectsApi, str]:
        client, namespace = cluster.locate(api.api_client if api else None, namespace)
        return api or CustomObjectsApi(client), namespace
