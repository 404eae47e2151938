"""The record of a fit: named series of steps, values and weights."""

import math
import uuid
from array import array
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.world import Number
from ..scores.scoring import Score

MAX_PENDING = 10_000
"""How many values of a series may wait on a GPU before they are fetched."""
COLUMNS = ("steps", "values", "weights")


class Series:
    """Values in the order of their steps. One that is on a GPU stays there until the series is read."""

    def __init__(self) -> None:
        self.steps = array("q")
        self._values = array("d")
        self._weights = array("d")
        self._pending: list[Number] = []  # value, weight, value, weight, …
        self.archived = 0  # so many of the first values are saved elsewhere, and left out of the state

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def values(self) -> "array[float]":
        self.fetch()
        return self._values

    @property
    def weights(self) -> "array[float]":
        self.fetch()
        return self._weights

    def add(self, step: int, value: Number, weight: Number = 1.0) -> None:
        """Append a value."""
        self.steps.append(step)
        if self._pending or isinstance(value, Tensor) or isinstance(weight, Tensor):
            self._pending += value, weight
            if len(self._pending) >= 2 * MAX_PENDING:
                self.fetch()
        else:
            self._values.append(value)
            self._weights.append(weight)

    def fetch(self) -> None:
        """Read the values that wait on a GPU, all at once."""
        if not self._pending:
            return
        tensors = [x.double() for x in self._pending if isinstance(x, Tensor)]
        fetched = iter(torch.stack(tensors).tolist())
        numbers = [next(fetched) if isinstance(x, Tensor) else x for x in self._pending]
        self._values.extend(numbers[::2])
        self._weights.extend(numbers[1::2])
        self._pending = []

    def state_dict(self) -> dict[str, Any]:
        tails = {name: torch.from_numpy(np.array(getattr(self, name)[self.archived :])) for name in COLUMNS}
        return {**tails, "start": self.archived}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state must start at the first value; `joined` makes it so."""
        self.steps = array("q", state["steps"].numpy().tobytes())
        self._values = array("d", state["values"].numpy().tobytes())
        self._weights = array("d", state["weights"].numpy().tobytes())
        self._pending, self.archived = [], state.get("archived", 0)


def joined(states: list[dict[str, Any]], archived: bool) -> dict[str, Any]:
    """One state from those that a record or a series had one after another. What none of them holds is NaN.

    With `archived`, all but the last stay saved where they are.
    """
    last = states[-1]
    if "values" not in last:
        parts = [name for name, part in last.items() if isinstance(part, dict)]
        return last | {name: joined([state[name] for state in states if name in state], archived) for name in parts}
    length = last["start"] + len(last["values"])
    whole = {name: torch.full([length], math.nan, dtype=torch.float64) for name in COLUMNS}
    whole["steps"] = torch.arange(length)
    whole["weights"].fill_(1)
    for state in states:
        for name in COLUMNS:
            whole[name][state["start"] : state["start"] + len(state[name])] = state[name]
    return {**whole, "start": 0, "archived": last["start"] if archived else 0}


class NamedSeries:
    """A series per name, each made when it is first asked for."""

    def __init__(self) -> None:
        self.by_name: defaultdict[str, Series] = defaultdict(Series)

    def __getitem__(self, name: str) -> Series:
        return self.by_name[name]

    def state_dict(self) -> dict[str, Any]:
        return {name: series.state_dict() for name, series in self.by_name.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            self[name].load_state_dict(saved)


class Record:
    """`merged` holds values over all ranks, and `own` this rank's, each weighted by its share in the merged one.

    Both have `train/loss` per batch and `valid/<score>` per validation. `merged` also has `lr` and `log/<name>`, and
    `own` has `time/<what>`.
    """

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.run_id = uuid.uuid4().hex
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        self.merged, self.own = NamedSeries(), NamedSeries()

    def add(self, name: str, step: int, score: Score) -> None:
        """Append a score to both."""
        self.merged[name].add(step, score.value, score.weight)
        self.own[name].add(step, score.own, score.share)

    def logged(self) -> dict[str, Series]:
        """The logged values by name, as far as the ranks have merged them."""
        return self.named("log/")

    def named(self, prefix: str) -> dict[str, Series]:
        """The merged series under a prefix that have values, by the rest of their names."""
        named = self.merged.by_name.items()
        return {name.removeprefix(prefix): series for name, series in named if name.startswith(prefix) and series}

    def fetch(self) -> None:
        """Leave no value on a GPU."""
        for series in *self.merged.by_name.values(), *self.own.by_name.values():
            series.fetch()

    def mark_archived(self) -> None:
        """Leave what has been saved so far out of later states, but for each series' last value."""
        for series in *self.merged.by_name.values(), *self.own.by_name.values():
            series.archived = max(0, len(series) - 1)

    def state_dict(self) -> dict[str, Any]:
        """What all ranks need. Each saves its `own` beside it."""
        timings = {name: series.state_dict() for name, series in self.own.by_name.items() if name.startswith("time/")}
        return {"run_id": self.run_id, "started": self.started, "merged": self.merged.state_dict(), "timings": timings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rank 0 gets the whole past at full weight. That stands if the number of ranks has changed."""
        self.run_id, self.started = state["run_id"], state["started"]
        self.merged.load_state_dict(state["merged"])
        self.own.load_state_dict(state["timings"])
        for name, saved in state["merged"].items():
            if name.startswith(("train/", "valid/")):
                values = saved["values"] if self.rank == 0 else torch.full_like(saved["values"], math.nan)
                shares = torch.full_like(values, float(self.rank == 0))
                self.own[name].load_state_dict({"steps": saved["steps"], "values": values, "weights": shares})
