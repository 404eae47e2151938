"""Callbacks that show a fit as it runs."""

from time import perf_counter
from typing import Any

from ..history.table import cells
from ..loop.callback import Callback
from ..loop.state import Kind
from .screen import Bar, show

REFRESH_SECONDS = 0.2
QUIET_SECONDS = 1.0
"""A `validate` or `get_preds` that takes less shows nothing."""


class Progress(Callback):
    """The progress bar and the table. Every fit has one, and `silent=True` turns it off."""

    _order = -5
    _raises_flags = changes_training = False

    def __init__(self, table: bool = True) -> None:
        self.table = table

    def on_train_begin(self, **_: object) -> None:
        self.refreshed, self.phase = 0.0, (-1, False)
        self._show("open")

    def on_batch_end(self, train: bool, epoch: int, **_: object) -> None:
        now = perf_counter()
        if self.phase != (epoch, train):
            self.phase, self.began, self.first = (epoch, train), now, self._done()
        if now - self.refreshed < REFRESH_SECONDS:
            return
        self.refreshed = now
        state = self.learn.state
        # A loss on a GPU is not shown: reading it would stall the host.
        note = f"loss {state.batch_loss:.4g}" if train and isinstance(state.batch_loss, float) else ""
        title, total, unit = f"epoch {epoch} of {state.n_epochs}", state.n_batches, "batch"
        if not self.table:
            title = "lr_find"
        if state.n_steps is not None:
            title = f"epoch {epoch}"
        if not train:
            title += ", validating"
        elif state.n_steps is not None:
            total, unit = state.n_steps, "step"
        self._show("bar", Bar(title, self._done(), total, unit, self.first, now - self.began, note))

    def on_report(self, **_: object) -> None:
        if self.table and not self.learn.recorder.silent:
            self._show("row", self.learn.recorder.names, cells(self.learn.recorder.latest_row()))

    def on_train_end(self, **_: object) -> None:
        self._show("close")

    def _done(self) -> int:
        state = self.learn.state
        return state.step if state.train and state.n_steps is not None else state.num_batch + 1

    def _show(self, *message: Any) -> None:
        if not self.learn.recorder.silent:
            show(*message)


class PassProgress(Callback):
    """The progress bar of a long `validate` or `get_preds`."""

    _raises_flags = False

    def on_validate_begin(self, **_: object) -> None:
        self.began, self.shown = perf_counter(), False
        self.next_refresh = self.began + QUIET_SECONDS

    def on_batch_end(self, kind: Kind, num_batch: int, n_batches: int | None, valid_set: str, **_: object) -> None:
        now = perf_counter()
        if num_batch == 0:
            self.began = now
        if now < self.next_refresh or self.learn.world.rank != 0:
            return
        if not self.shown:
            show("open")
        self.shown, self.next_refresh = True, now + REFRESH_SECONDS
        title = f"validating {valid_set}".strip() if kind is Kind.VALIDATE else "predicting"
        show("bar", Bar(title, num_batch + 1, n_batches, "batch", 1, now - self.began))

    def on_validate_end(self, **_: object) -> None:
        if self.shown:
            show("close")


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
