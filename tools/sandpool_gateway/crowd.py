"""Gives each open connection a thread, and bounds their number."""

import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from . import limits
from .findings import Findings


class Crowd:
    def __init__(self, serve: Callable[[socket.socket], None], findings: Findings) -> None:
        self._serve = serve
        self._findings = findings
        self._changed = threading.Condition()
        # A dictionary keeps the order, so the oldest connection is the first.
        self._open: dict[socket.socket, None] = {}

    def admit(self, connection: socket.socket) -> None:
        """Makes room if need be, since idle connections must not shut out those that have something to say."""
        with self._changed:
            if len(self._open) >= limits.OPEN_CONNECTIONS:
                self._findings.note(f"connections were closed early, because {limits.OPEN_CONNECTIONS} were open")
                _hang_up(next(iter(self._open)))
                self._changed.wait_for(lambda: len(self._open) < limits.OPEN_CONNECTIONS)
            self._open[connection] = None
        threading.Thread(target=self._attend, args=[connection], daemon=True).start()

    def dismiss(self, seconds: float) -> bool:
        """Ends every connection, and returns whether all that had arrived on them was read in time."""
        with self._changed:
            for connection in self._open:
                _hang_up(connection)
            return self._changed.wait_for(lambda: not self._open, seconds)

    def _attend(self, connection: socket.socket) -> None:
        try:
            self._serve(connection)
        except Exception as error:  # noqa: BLE001 - A fault on one connection must not go unreported.
            self._findings.note(f"a connection could not be served, because of a {type(error).__name__}")
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            with self._changed:
                del self._open[connection]
                connection.close()
                self._changed.notify()


def _hang_up(connection: socket.socket) -> None:
    """Its thread still reads what has arrived, and then finds the end."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
