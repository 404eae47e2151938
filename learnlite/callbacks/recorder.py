"""`learn.recorder`: fills the record of a fit, and shows it as lists, a `History` and plots."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from ..history.files import POSITIONS, TIMINGS
from ..history.history import History, mean_loss, named_timings
from ..loop.callback import Changes, LearnerCallback
from ..loop.record import Record
from ..scores.columns import Columns
from ..scores.scoring import Score
from .description import describe_fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from ..learner import Learner


def status_after(exception: BaseException | None) -> str:
    """How a fit has ended."""
    if exception is None:
        return "finished"
    return "interrupted" if isinstance(exception, KeyboardInterrupt | SystemExit) else "failed"


class Recorder(LearnerCallback):
    """`learn.recorder`: the losses, metrics and learning rates of the latest fit, over all ranks.

    Reading it never involves the other ranks. Set `silent` to turn the progress display off.
    """

    _order = -10
    _raises_flags = changes_training = False

    def __init__(self, learn: "Learner") -> None:
        super().__init__(learn)
        self.silent = learn.silent
        self.score_names: list[str] = []
        self._take_columns(Columns(learn))
        self.record = Record()
        self.ranks = 1
        self.description: dict[str, object] = {}  # the fit's settings
        self._items = 0
        self.by_steps = False  # the table's rows go by step, not by epoch
        self.status = "running"
        self.suggestion: float | None = None  # set by `lr_find`
        self._lists: dict[str, list[float]] = {"train/loss": [], "lr": []}

    @property
    def names(self) -> list[str]:
        """The columns of the table."""
        return ["step" if self.by_steps else "epoch", "train_loss", *self.score_names, "time"]

    @property
    def losses(self) -> list[float]:
        """The raw loss of each training batch."""
        return self._as_list("train/loss")

    @property
    def lrs(self) -> list[float]:
        """The learning rate of each training batch, in the last layer group."""
        return self._as_list("lr")

    @property
    def val_losses(self) -> list[float]:
        """The loss of each validation; NaN where one was skipped."""
        return self._scores()[:, 0].tolist()

    @property
    def metrics(self) -> list[list[float]]:
        """The metrics of each validation, without the loss."""
        return self._scores()[:, 1:].tolist()

    @property
    def history(self) -> History:
        """The same as a `History`, with named columns."""
        merged = self.record.merged
        run = {
            **self.description,
            "names": self.score_names,
            "world_size": self.ranks,
            "status": self.status,
            "higher_is_better": self.higher_is_better,
        }
        losses, weights = np.array(merged["train/loss"].values), np.array(merged["train/loss"].weights)
        rates = np.array(merged["lr"].values)
        logged = {name: (np.array(each.steps), np.array(each.values)) for name, each in self.record.logged().items()}
        timings = named_timings(self.timings())
        return History(run, losses, self._scores(), rates, timings, weights, self.positions(), logged)

    def positions(self, start: int = 0) -> np.ndarray:
        """The epoch and the step of each row from `start` on."""
        return np.column_stack([self.record.own[f"time/{name}"].values[start:] for name in POSITIONS])

    def timings(self, start: int = 0) -> np.ndarray:
        """This rank's timings from row `start` on, with the columns of the history files."""
        columns = [self.record.own[f"time/{name}"] for name in TIMINGS[1:]]
        return np.column_stack([columns[0].steps[start:], *(column.values[start:] for column in columns)])

    def latest_row(self) -> list[float]:
        """The table's latest row."""
        merged, seconds = self.record.merged, self.record.own["time/seconds"]
        start = seconds.steps[-2] if len(seconds) > 1 else 0
        train_loss = mean_loss(merged["train/loss"].values[start:], merged["train/loss"].weights[start:])
        scores = [merged[f"valid/{name}"].values[-1] for name in self.score_names]
        place = self.record.own[f"time/{self.names[0]}"].values[-1]
        return [place, train_loss, *scores, seconds.values[-1]]

    @contextmanager
    def around(self, fitting: bool) -> Iterator[None]:
        self.record, state = self.learn.current_run.record, self.learn.state
        self.by_steps = state.n_steps is not None or state.validate_every is not None
        yield

    def on_train_begin(self, **_: object) -> Changes:
        self.silent = self.silent or self.learn.world.rank != 0
        self.ranks, self.description = self.learn.world.size, describe_fit(self.learn)
        own = self.record.own
        if resumed := self.record.named("valid/"):
            self.score_names = list(resumed)
        if not own["time/epoch"]:  # in a checkpoint from before fits by steps, each row is an epoch
            for epoch, batches in enumerate(own["time/seconds"].steps):
                own["time/epoch"].add(batches, epoch)
                own["time/step"].add(batches, batches)
        self._start_row()
        return {"last_metrics": self._scores()[-1].tolist()} if resumed else None

    def on_epoch_begin(self, validate_every: int | None, **_: object) -> None:
        if validate_every is None or not self._items:  # a logger may take long to open at train start
            self._start_row()

    def on_batch_end(self, train: bool, n_items: int, iteration: int, **_: object) -> None:
        if train:
            run = self.learn.current_run
            self.record.add("train/loss", iteration, run.batch_score)
            self.record.merged["lr"].add(iteration, run.batch_rate)
            self._items += n_items
            self._trained = perf_counter()

    def on_report(self, epoch: int, step: int, iteration: int, **_: object) -> None:
        run = self.learn.current_run
        if not self.record.own["time/seconds"]:
            self._take_columns(run.columns)
        scores = dict(run.scores or {})
        for name in self.score_names:
            self.record.add(f"valid/{name}", iteration, scores.pop(name, Score()))
        for name, score in scores.items():  # the table's columns are fixed by its first row
            self.record.merged[f"log/{name}"].add(iteration, score.value)
        timings = {
            "epoch": epoch,
            "step": step,
            "seconds": perf_counter() - self._began,
            "train_seconds": self._trained - self._began,
            "items": self._items,
            "data_wait": run.data_wait - self._data_wait,
            "rank_wait": run.world.waited - self._rank_wait,
        }
        for name, value in timings.items():
            self.record.own[f"time/{name}"].add(iteration, value)
        self._start_row()

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        if exception is not None and self.ranks == 1:  # after an error, several ranks cannot meet
            self.learn.current_run.logbook.merge()
        self.record.fetch()
        self.status = status_after(exception)

    def plot_losses(self, ax: "Axes | None" = None) -> "Figure":
        """Plot the training and validation losses, and return the figure."""
        from ..history import plots

        figure, axes = plots.panels(1, ax)
        plots.draw_losses(axes[0], self.history)
        return figure

    def plot_metrics(self, ax: "Axes | None" = None) -> "Figure":
        """Plot each metric, or the validation loss if there is none, and return the figure."""
        from ..history import plots

        names, history = self.score_names[1:] or self.score_names, self.history
        figure, axes = plots.panels(len(names), ax)
        for each, name in zip(axes, names):
            plots.draw_metric(each, history, name)
        return figure

    def plot_lr(self, ax: "Axes | None" = None) -> "Figure":
        """Plot the learning rate, and return the figure."""
        from ..history import plots

        figure, axes = plots.panels(1, ax)
        plots.draw_rates(axes[0], self.history)
        return figure

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """After `lr_find`, plot the loss against the learning rate, and return the figure."""
        from ..history import plots

        figure, axes = plots.panels(1, ax)
        plots.draw_finder(axes[0], self.history, self.suggestion)
        return figure

    def _take_columns(self, columns: Columns) -> None:
        directions = columns.of_fit()
        self.score_names = list(directions)
        self.higher_is_better = {name: higher for name, higher in directions.items() if higher is not None}

    def _start_row(self) -> None:
        run = self.learn.current_run
        self._began = self._trained = perf_counter()
        self._items = 0
        self._data_wait, self._rank_wait = run.data_wait, run.world.waited

    def _scores(self) -> np.ndarray:
        return np.column_stack([self.record.merged[f"valid/{name}"].values for name in self.score_names])

    def _as_list(self, name: str) -> list[float]:
        # Lists take four times the memory, so they are built only when asked for, and only what is new.
        values = self._lists[name]
        values.extend(self.record.merged[name].values[len(values) :])
        return values
