"""Runs native code in a child process, so that a crash or a hang costs one call rather than the report."""

import os
import pickle
import resource
import signal
from collections.abc import Callable
from typing import BinaryIO, Concatenate, Generic, NamedTuple, NoReturn, ParamSpec, TypeVar, cast

from . import limits
from .limits import Deadline

State = TypeVar("State")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

OUT_OF_TIME = "the time for it ran out"


class Unreadable(Exception):
    """Something could not be examined. The text says why, for the report."""


class _Child(NamedTuple):
    pid: int
    calls: BinaryIO
    answers: BinaryIO


class Worker(Generic[State]):
    """A child that holds what `prepare` returns. If it dies, the next call starts another."""

    def __init__(self, prepare: Callable[[], State]) -> None:
        self._prepare = prepare
        self._child: _Child | None = None

    def call(
        self,
        deadline: Deadline,
        function: Callable[Concatenate[State, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Has the child call a function with its state. Any failure is raised as `Unreadable`."""
        seconds = min(deadline.remaining(), limits.STEP_SECONDS)
        if seconds == 0:
            raise Unreadable(OUT_OF_TIME)
        child = self._child = self._child or self._start()
        try:
            child.calls.write(pickle.dumps((seconds, function, arguments, keywords)))
            answer = pickle.load(child.answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            hung = self.stop() == -signal.SIGALRM
            raise Unreadable(OUT_OF_TIME if hung else "the program that read it crashed") from None
        if isinstance(answer, Unreadable):
            raise answer
        return cast(Result, answer)

    def stop(self) -> int | None:
        """Ends the child, if there is one, and returns its exit code."""
        child, self._child = self._child, None
        if child is None:
            return None
        os.kill(child.pid, signal.SIGKILL)
        child.calls.close()
        child.answers.close()
        return os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])

    def _start(self) -> _Child:
        read_calls, write_calls = os.pipe()
        read_answers, write_answers = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.close(write_calls)
            os.close(read_answers)
            self._serve(os.fdopen(read_calls, "rb"), os.fdopen(write_answers, "wb"))
        os.close(read_calls)
        os.close(write_answers)
        return _Child(pid, os.fdopen(write_calls, "wb", buffering=0), os.fdopen(read_answers, "rb"))

    def _serve(self, calls: BinaryIO, answers: BinaryIO) -> NoReturn:
        try:
            _restrain_this_process()
            state = None
            while True:
                seconds, function, arguments, keywords = pickle.load(calls)
                # The alarm has no handler, so it ends the process even inside native code.
                signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
                try:
                    state = self._prepare() if state is None else state
                    answer = function(state, *arguments, **keywords)
                except Exception as error:  # noqa: BLE001 - A hostile disk can cause any error.
                    answer = Unreadable(explain(error))
                signal.setitimer(signal.ITIMER_REAL, 0)
                pickle.dump(answer, answers)
                answers.flush()
        finally:
            # The child must never return into its parent's code.
            os._exit(1)


def explain(error: Exception) -> str:
    """Puts an error into words, without the place in its source that The Sleuth Kit's binding puts first."""
    text = str(error).split(") ", 1)[-1] if "(tsk3.c" in str(error) else str(error)
    return " ".join(text.split()) or type(error).__name__


def _restrain_this_process() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (limits.WORKER_BYTES, limits.WORKER_BYTES))
    # When memory runs out, the kernel must pick the worker rather than the process that holds the findings.
    try:
        with open("/proc/self/oom_score_adj", "wb") as score:
            score.write(b"1000")
    except OSError:
        pass
