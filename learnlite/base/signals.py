"""Hold back a signal until the work is at a point where it can stop without loss."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handling(number: int, handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on this signal, unless the program has its own handler or this is not the main thread."""
    previous = signal.getsignal(number)
    ours = previous in (signal.SIG_DFL, signal.default_int_handler)
    if not ours or threading.current_thread() is not threading.main_thread():
        yield
        return

    def receive(*_: Any) -> None:
        handler()

    signal.signal(number, receive)
    try:
        yield
    finally:
        signal.signal(number, previous)


class Interrupt:
    """Ctrl-C that waits while `held` is true. A second one never waits."""

    def __init__(self, held: bool = False) -> None:
        self.held, self.pending = held, False

    def __call__(self) -> None:
        if self.pending or not self.held:
            raise KeyboardInterrupt
        self.pending = True

    def release(self) -> None:
        """Stop holding, and raise the interrupt if one came."""
        self.held = False
        if self.pending:
            raise KeyboardInterrupt
