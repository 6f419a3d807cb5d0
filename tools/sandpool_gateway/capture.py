"""The daemon that writes capture.pcap."""

import time

from . import folder, pcap
from .attempts import Attempts
from .findings import Findings
from .tap import Frame, Tap

FRAMES_IN_A_STEP = 200
CUT = "the capture was cut"


class Capture:
    def __init__(self, tap: Tap, bound: int, findings: Findings) -> None:
        self._tap = tap
        self._bound = bound
        self._findings = findings
        self._file = pcap.Writer(folder.CAPTURE, bound)
        self._attempts = Attempts()

    def step(self, seconds: float) -> None:
        self._tap.wait(seconds)
        for _ in range(FRAMES_IN_A_STEP):
            if not (frame := self._tap.read()):
                break
            self._record(frame)
        self._file.flush()
        self._note_drops()

    def finish(self) -> None:
        # A guest may still be sending, so the end is a time and not an empty queue.
        end = time.time_ns() // 1000
        self._note_drops()
        while (frame := self._tap.read()) and frame.microseconds <= end:
            self._record(frame)
        self._file.close()

    def _record(self, frame: Frame) -> None:
        if not self._file.add(frame.microseconds, frame.content):
            self._findings.note(f"{CUT} at {self._bound} bytes")
        if frame.is_incoming and (destination := self._attempts.find(frame.content)):
            self._findings.add(destination.protocol, destination._asdict(), frame.microseconds / 1e6)

    def _note_drops(self) -> None:
        if self._tap.has_dropped():
            self._findings.note("packets were dropped, because they came faster than they could be captured")
