"""The ways in which a call fails, as the exceptions that Python has for them."""

from __future__ import annotations

import errno

from .text import printable


class CallError(OSError):
    """A command, a read or a write has failed, for a cause that Python has no exception for."""


class NoSuchUser(CallError):
    """The guest has no such account."""


class TooLarge(CallError):
    """The file or the input is over the limit."""


class ResultLost(CallError):
    """The command may have run, but the guest has restarted, or has not kept what it printed."""


class Unavailable(CallError, ConnectionError):
    """No try has had an answer. The call may have been carried out."""


class CommandTimeout(TimeoutError):
    """The command and its children have been ended. `stdout` and `stderr` have what it had printed."""

    def __init__(self, message: str, stdout: bytes = b"", stderr: bytes = b"") -> None:
        super().__init__(message)
        self.stdout, self.stderr = stdout, stderr


_NUMBERS = {"NotFound": errno.ENOENT, "IsAFolder": errno.EISDIR, "PermissionDenied": errno.EACCES}
_CLASSES = {"NoSuchUser": NoSuchUser, "TooLarge": TooLarge, "ResultLost": ResultLost}


def exception(kind: str, message: str, subject: str) -> OSError:
    """`subject` is the program or the path."""
    if kind in _NUMBERS:
        # OSError picks its subclass by the number.
        return OSError(_NUMBERS[kind], printable(message.removeprefix(f"{subject}: ")), subject)
    return _CLASSES.get(kind, CallError)(printable(message))
