"""The record of a fit."""

import uuid
from array import array
from datetime import UTC, datetime
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ..base.world import Number
from ..history.files import PER_BATCH, PER_EPOCH, TIMINGS
from ..history.history import History, mean_loss, named_timings
from ..history.names import score_names
from ..loop.callback import LearnerCallback
from ..loop.run import Loop
from ..scores.metrics import metric_name

MERGED = ("merged_losses", "merged_metrics")
MAX_PENDING = 10_000
"""How many batches' losses may wait on a GPU before they are fetched."""


class Recorder(LearnerCallback):
    """`learn.recorder`: the losses, metrics and learning rates of the latest fit, over all ranks.

    Reading it never involves the other ranks. Set `silent` to turn the progress display off.
    """

    _order = -10
    _raises_flags = False
    learn: Loop

    def __init__(self, learn: Loop) -> None:
        super().__init__(learn)
        self.silent = learn.silent
        self.score_names = score_names(map(metric_name, learn.metrics))
        self.run_id = uuid.uuid4().hex
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        self.suggestion: float | None = None  # set by `lr_find`
        self._tables = {name: array("d") for name in (*PER_BATCH, *PER_EPOCH, *MERGED)}
        self._pending: list[tuple[Number, ...]] = []
        self._lists: dict[str, list[float]] = {"merged_losses": [], "lrs": []}

    @property
    def names(self) -> list[str]:
        """The columns of the epoch table."""
        return ["epoch", "train_loss", *self.score_names, "time"]

    @property
    def losses(self) -> list[float]:
        """The raw loss of each training batch."""
        return self._as_list("merged_losses")

    @property
    def lrs(self) -> list[float]:
        """The learning rate of each training batch, in the last layer group."""
        return self._as_list("lrs")

    @property
    def val_losses(self) -> list[float]:
        """The validation loss of each epoch; NaN where there was no validation."""
        return self._scores()[:, 0].tolist()

    @property
    def metrics(self) -> list[list[float]]:
        """The metrics of each epoch, without the loss."""
        return self._scores()[:, 1:].tolist()

    @property
    def history(self) -> History:
        """The same as a `History`, with named columns."""
        tables = self.tables()
        timings = named_timings(np.reshape(tables["timings"], (-1, len(TIMINGS))))
        run = {
            "names": self.score_names,
            "world_size": vars(self).get("ranks", 1),
            "status": vars(self).get("status", "running"),
        }
        return History(run, np.array(tables["merged_losses"]), self._scores(), np.array(tables["lrs"]), timings)

    def tables(self) -> "dict[str, array[float]]":
        """All values so far, row after row: this rank's own as its files hold them, and the merged ones."""
        if self._pending:
            scores = torch.stack(
                [
                    torch.as_tensor(x, dtype=torch.float64, device=self.learn.device)
                    for row in self._pending
                    for x in row
                ]
            )
            self._pending = []
            for row in scores.view(-1, 3).tolist():
                self._append_loss(*row)
        return self._tables

    def latest_row(self) -> list[float]:
        """The latest epoch's line of the table."""
        timings, width = self._tables["timings"], len(TIMINGS)
        start = int(timings[-2 * width]) if len(timings) > width else 0
        train_loss = mean_loss(self._tables["merged_losses"][start:])
        return [
            len(timings) // width - 1,
            train_loss,
            *self._tables["merged_metrics"][-len(self.score_names) :],
            timings[1 - width],
        ]

    def on_train_begin(self, **_: object) -> None:
        self.silent = self.silent or self.learn.world.rank != 0
        self.ranks = self.learn.world.size

    def on_epoch_begin(self, **_: object) -> None:
        self._began = self._trained = perf_counter()
        self._items, self._waits = 0, (self.learn.data_wait, self.learn.world.waited)

    def on_batch_end(self, train: bool, n_items: int, **_: object) -> None:
        if not train:
            return
        score = self.learn.score
        if isinstance(score.value, float) and not self._pending:
            self._append_loss(score.value, score.own, score.share)
        else:
            self._pending.append((score.value, score.own, score.share))
        self._tables["lrs"].append(self.learn.rate)
        self._items += n_items
        self._trained = perf_counter()
        if len(self._pending) >= MAX_PENDING:
            self.tables()

    def on_epoch_end(self, **_: object) -> None:
        tables, learn = self.tables(), self.learn
        for score in learn.scores:
            for table, value in (
                ("merged_metrics", score.value),
                ("metrics", score.own),
                ("metric_weights", score.share),
            ):
                tables[table].append(float(value))
        times = perf_counter() - self._began, self._trained - self._began
        waits = learn.data_wait - self._waits[0], learn.world.waited - self._waits[1]
        tables["timings"].extend([len(tables["losses"]), *times, self._items, *waits])

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        self.tables()
        stopped = isinstance(exception, KeyboardInterrupt | SystemExit)
        self.status = "finished" if exception is None else "interrupted" if stopped else "failed"

    def plot_losses(self, ax: Any = None) -> Any:
        """Plot the training and validation losses, and return the figure."""
        from ..history import plots

        figure, axes = plots.panels(1, ax)
        plots.draw_losses(axes[0], self.history)
        return figure

    def plot_metrics(self, ax: Any = None) -> Any:
        """Plot each metric, or the validation loss if there is none, and return the figure."""
        from ..history import plots

        names, history = self.score_names[1:] or self.score_names, self.history
        figure, axes = plots.panels(len(names), ax)
        for each, name in zip(axes, names):
            plots.draw_metric(each, history, name)
        return figure

    def plot_lr(self, ax: Any = None) -> Any:
        """Plot the learning rate, and return the figure."""
        from ..history import plots

        figure, axes = plots.panels(1, ax)
        plots.draw_rates(axes[0], self.history)
        return figure

    def plot(self, ax: Any = None) -> Any:
        """After `lr_find`, plot the loss against the learning rate, and return the figure."""
        from ..history import plots

        figure, axes = plots.panels(1, ax)
        plots.draw_finder(axes[0], self.history, self.suggestion)
        return figure

    def _append_loss(self, merged: Any, own: Any, share: Any) -> None:
        self._tables["merged_losses"].append(merged)
        self._tables["losses"].append(own)
        self._tables["weights"].append(share)

    def _scores(self) -> np.ndarray:
        return np.array(self._tables["merged_metrics"]).reshape(-1, len(self.score_names))

    def _as_list(self, table: str) -> list[float]:
        # Lists take four times the memory, so they are built only when asked for, and only what is new.
        values = self._lists[table]
        values.extend(self.tables()[table][len(values) :])
        return values
