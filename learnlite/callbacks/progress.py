"""Callbacks that show a fit as it runs."""

from time import perf_counter
from typing import Any

from ..history.table import cells
from ..loop.callback import Callback
from .screen import show

REFRESH_SECONDS = 0.2


class Progress(Callback):
    """The progress bar and the epoch table. Every fit has one, and `silent=True` turns it off."""

    _order = -5
    _raises_flags = changes_training = False

    def __init__(self, table: bool = True) -> None:
        self.table = table

    def on_train_begin(self, **_: object) -> None:
        self.refreshed, self.phase = 0.0, (-1, False)
        self._show("open", self.learn.recorder.names)

    def on_batch_end(self, train: bool, epoch: int, **_: object) -> None:
        now = perf_counter()
        if self.phase != (epoch, train):
            self.phase, self.began = (epoch, train), now
        if now - self.refreshed >= REFRESH_SECONDS:
            self.refreshed = now
            state = self.learn.state
            # A loss on a GPU is not shown: reading it would stall the host.
            note = f"loss {state.batch_loss:.4g}" if train and isinstance(state.batch_loss, float) else ""
            title = f"epoch {epoch} of {state.n_epochs}" if self.table else "lr_find"
            if not train:
                title += ", validating"
            self._show("bar", title, state.num_batch + 1, state.n_batches, now - self.began, note)

    def on_epoch_end(self, **_: object) -> None:
        if self.table and not self.learn.recorder.silent:
            self._show("row", cells(self.learn.recorder.latest_row()))

    def on_train_end(self, **_: object) -> None:
        self._show("close")

    def _show(self, *message: Any) -> None:
        if not self.learn.recorder.silent:
            show(*message)


class ShowGraph(Callback):
    """In a notebook, draws the loss curve as it trains, every few `seconds` and at the end."""

    _order = -6
    _raises_flags = _in_lr_find = changes_training = False

    def __init__(self, seconds: float = 2.0) -> None:
        self.seconds = seconds

    def on_train_begin(self, **_: object) -> None:
        self.drawn = perf_counter()

    def on_batch_end(self, train: bool, **_: object) -> None:
        if train and perf_counter() - self.drawn >= self.seconds:
            self.on_train_end()

    def on_train_end(self, **_: object) -> None:
        if not self.learn.recorder.silent:
            show("graph", self.learn.recorder.history)
        self.drawn = perf_counter()
