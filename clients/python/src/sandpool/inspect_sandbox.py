"""The sandbox provider for Inspect, which finds it by the package's entry point.

With `sandbox=("sandpool", "POOL")`, each sample has a lease of its own.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from .faults import CommandTimeout, NoSuchUser, ResultLost, TooLarge, Unavailable
from .guest import Lease
from .lease import LeaseError, LeaseLost

T = TypeVar("T")
log = logging.getLogger(__name__)
_unreleased: set[SandpoolSandbox] = set()


# Without the extra, mypy sees no types for Inspect.
@sandboxenv(name="sandpool")
class SandpoolSandbox(SandboxEnvironment):  # type: ignore[misc, unused-ignore]
    """One sample's VM. `lease` has its job's name, its vmid and its addresses."""

    def __init__(self, pool: str) -> None:
        super().__init__()
        self.lease = Lease(pool)
        self._pool, self._has_vm = pool, False
        # A release must wait for a hand-over that is under way in a thread which its sample has abandoned.
        self._changing = threading.Lock()

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _pool_in(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sandbox = await _in_thread(lambda: cls(_pool_in(config)))
        _unreleased.add(sandbox)
        try:
            await _in_thread(sandbox._acquire)
        except BaseException:
            await sandbox._release(interrupted=True)
            raise
        return {"default": sandbox}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._release(interrupted)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        for sandbox in [sandbox for sandbox in _unreleased if sandbox._pool == _pool_in(config)]:
            if cleanup:
                await sandbox._release(interrupted=True)
            else:
                _unreleased.discard(sandbox)
                log.warning("job %s keeps its VM until this process has ended and its lease is stale", sandbox.lease.name)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            done = await self._call(self.lease.exec, cmd, user, input=input, cwd=cwd, env=env, timeout=timeout, max_bytes=limit)
        except FileNotFoundError as error:
            # A model is to see a missing program as it would in a shell.
            return ExecResult(success=False, returncode=127, stdout="", stderr=f"{error.filename}: {error.strerror}\n")
        stdout, stderr = _text(done.stdout), _text(done.stderr)
        if done.truncated:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        return ExecResult(success=done.returncode == 0, returncode=done.returncode, stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._call(self.lease.write, file, user, data=contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            content = await self._call(self.lease.read, file, user, max_bytes=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except TooLarge as error:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
        return content.decode() if text else content

    async def _call(self, method: Callable[..., T], subject: str | list[str], user: str | None, **options: Any) -> T:
        with _as_inspect_errors():
            return await _in_thread(lambda: method(subject, user=self._account(user), **options))

    def _account(self, user: str | None) -> str | None:
        """Inspect may give a user's number, and a call takes a name."""
        if user is None or not user.isdecimal():
            return user
        accounts = (line.split(":") for line in _text(self.lease.read("/etc/passwd", max_bytes=1 << 20)).splitlines())
        return next((fields[0] for fields in accounts if fields[2:3] == [user]), user)

    def _acquire(self) -> None:
        with self._changing:
            self.lease.__enter__()
            self._has_vm = True

    async def _release(self, interrupted: bool) -> None:
        def release() -> None:
            with self._changing:
                if self._has_vm:
                    self._has_vm = False
                    self.lease.__exit__(InterruptedError if interrupted else None, None, None)

        self.lease.cancel()
        try:
            with anyio.CancelScope(shield=True):
                await _in_thread(release)
        except LeaseError as error:
            # Each call has proved the lease, so its later loss takes nothing from the sample's result.
            log.warning("job %s had lost its VM: %s", self.lease.name, error)
        _unreleased.discard(self)


async def _in_thread(work: Callable[[], T]) -> T:
    """In anyio's shared limit of threads, samples that wait for a VM could starve those that have one."""
    result: T = await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return result


@contextlib.contextmanager
def _as_inspect_errors() -> Iterator[None]:
    try:
        yield
    except CommandTimeout as error:
        raise SandboxTimeoutError(str(error), _text(error.stdout + error.stderr), reason="command") from error
    except TimeoutError as error:
        raise SandboxTimeoutError(str(error), reason="no_response") from error
    except NoSuchUser as error:
        raise SandboxUserUnsupportedError(str(error)) from error
    except (LeaseLost, ResultLost, Unavailable) as error:
        raise SandboxUnavailableError(str(error)) from error


def _pool_in(config: SandboxEnvironmentConfigType | None) -> str:
    if not config or not isinstance(config, str):
        raise ValueError('name a VmPool, as in sandbox=("sandpool", "POOL") or --sandbox sandpool:POOL')
    # Inspect turns the name into a path if the task's folder has a file of that name.
    return os.path.basename(config) if os.path.isabs(config) else str(config)


def _text(printed: bytes) -> str:
    return printed.decode(errors="replace")
