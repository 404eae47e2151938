"""Hand values to a logger on a thread, so that one that is slow or failing never holds the training up."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...base.output import say

CHUNK = 1000
"""The most values in one write, which is MLflow's limit."""
PATIENCE = 60.0
"""The seconds that a fit's end waits for a logger that takes nothing."""


class Point(NamedTuple):
    step: int
    name: str
    value: float


class Sender:
    """Calls `write` with the points in order. What it fails to write is tried again with the next ones."""

    def __init__(self, name: str, write: Callable[[list[Point]], None]) -> None:
        self.name, self.write = name, write
        self.waiting: deque[Point] = deque()
        self.chunk: list[Point] = []  # what is being written
        self.failing = self.closing = False
        self.wake = threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def put(self, points: Iterable[Point]) -> None:
        """Return at once."""
        self.waiting.extend(points)
        self.wake.set()

    def close(self) -> None:
        """Wait for as long as the logger makes progress, and say what it has not taken."""
        self.closing, before = True, None
        self.wake.set()
        while self.thread.is_alive() and before != self._left():
            before = self._left()
            self.thread.join(PATIENCE)
        if left := self._left():
            self.waiting.clear()
            say(f"{self.name} has not logged the last {left} values. learn.recorder holds them.", stream="stderr")

    def _left(self) -> int:
        return len(self.waiting) + len(self.chunk)

    def _run(self) -> None:
        last_try = False
        while not last_try:
            self.wake.wait()
            self.wake.clear()
            last_try = self.closing
            try:
                self._write_all()
            except Exception as error:
                if not self.failing:  # no warning, which the user may have made an error
                    say(f"{self.name} failed with {error!r}. Training goes on, and it tries again.", stream="stderr")
                self.failing = True

    def _write_all(self) -> None:
        while self._left():
            self.chunk = self.chunk or [self.waiting.popleft() for _ in range(min(CHUNK, len(self.waiting)))]
            self.write(self.chunk)
            self.chunk, self.failing = [], False
