"""One run's history, merged and per rank."""

import html
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .files import POSITIONS, TIMINGS
from .table import cells, html_table, text_table

Logged = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(repr=False, eq=False)
class RankHistory:
    """One rank's own values: `losses` per batch, and `metrics` and `timings` per validation."""

    losses: np.ndarray
    metrics: np.ndarray
    timings: dict[str, np.ndarray]


@dataclass(repr=False, eq=False)
class History:
    """A run, as `read_history` returns it. Index it by column name: `history["accuracy"]`.

    `losses`, their `batch_weights` and `lrs` have one value per batch, and `metrics` one row per validation, in the
    order of `names`. `positions` has each row's epoch and step. `logged[name]` is `(steps, values)`, with batch
    numbers as steps. `ranks` holds each rank's own values, and `run` the run's description.
    """

    run: dict[str, Any]
    losses: np.ndarray
    metrics: np.ndarray
    lrs: np.ndarray
    timings: dict[str, np.ndarray]
    batch_weights: np.ndarray
    positions: np.ndarray
    logged: Logged = field(default_factory=dict)
    ranks: list[RankHistory] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """The columns of `metrics`, `valid_loss` first."""
        return list(self.run["names"])

    @property
    def finished(self) -> bool:
        """False while the run goes on, and after it failed, was interrupted or was killed."""
        return bool(self.run["status"] == "finished")

    @property
    def unit(self) -> str:
        """What the table's rows go by: "step" for a fit with `steps` or `validate_every`, else "epoch"."""
        return "step" if self.run.get("steps") is not None or self.run.get("validate_every") else "epoch"

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The table by column: `epoch` or `step`, `train_loss`, the `names`, and `time` in seconds."""
        ends = self.timings["last_batch"].astype(int)
        spans = [slice(start, end) for start, end in zip([0, *ends], ends)]
        train_loss = [mean_loss(self.losses[span], self.batch_weights[span]) for span in spans]
        scores = dict(zip(self.names, self.metrics.T))
        return {
            self.unit: self[self.unit],
            "train_loss": np.array(train_loss),
            **scores,
            "time": self.timings["seconds"],
        }

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self.names:
            return self.metrics[:, self.names.index(name)]
        if name in POSITIONS:
            return np.nan_to_num(self.positions[:, POSITIONS.index(name)], nan=-1).astype(int)  # -1 if it was lost
        columns = self.columns
        if name not in columns:
            hint = f" Logged values are in history.logged[{name!r}]." if name in self.logged else ""
            raise KeyError(f"No column {name!r}; this run has {', '.join(columns)}.{hint}")
        return columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def to_pandas(self, per_rank: bool = False) -> Any:
        """A `DataFrame` with a row per validation, or per rank and validation. It needs pandas installed."""
        import pandas

        if not per_rank:
            return pandas.DataFrame(self.columns)
        own = [
            {"rank": r, self.unit: self[self.unit], **dict(zip(self.names, x.metrics.T)), **x.timings}
            for r, x in enumerate(self.ranks)
        ]
        return pandas.concat(map(pandas.DataFrame, own), ignore_index=True)

    def summary(self) -> str:
        """One line on the size of the run and how it ended."""
        status = "finished" if self.finished else f"unfinished ({self.run['status']})"
        rows = f"{len(self.metrics)} {'epoch' if self.unit == 'epoch' else 'validation'}(s)"
        return f"{self.run['world_size']} rank(s), {rows}, {len(self.losses)} batches, {status}"

    def __repr__(self) -> str:
        return f"{text_table(*self._table())}\n{self.summary()}"

    def _repr_html_(self) -> str:
        return f"{html_table(*self._table())}<p>{html.escape(self.summary())}</p>"

    def _table(self) -> tuple[list[str], list[list[str]]]:
        columns = self.columns
        return list(columns), [cells(row) for row in zip(*columns.values())]


def mean_loss(losses: ArrayLike, weights: ArrayLike) -> float:
    """A row's training loss: the weighted mean of its batches' losses, without those of weight 0."""
    losses, weights = np.asarray(losses), np.asarray(weights)
    counted = weights != 0
    with np.errstate(invalid="ignore", over="ignore"):
        return float(np.sum(losses[counted] * weights[counted]) / np.sum(weights))


def named_timings(table: np.ndarray) -> dict[str, np.ndarray]:
    """The columns of a timings table, and the `items_per_second` that follow from them."""
    timings = dict(zip(TIMINGS, np.array(table).T))
    with np.errstate(invalid="ignore", divide="ignore"):
        return {**timings, "items_per_second": timings["items"] / timings["train_seconds"]}
