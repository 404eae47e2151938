"""`log`: each rank notes values as it goes, and every few seconds the ranks merge them into the record."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter

import numpy as np
from torch import Tensor

from ..base.swapping import pushed
from ..base.torch_private import never_compiled, unwatched
from ..base.world import Number, World
from ..scores.losses import EMPTY_WEIGHT, Mean, Sum, as_number, form_of, is_one_number
from .record import Record, Series
from .state import Kind, State

SUMMED = -1.0
"""The weight that marks a value as part of a sum."""
FLUSH_SECONDS = 5.0
FLUSH_BATCHES = 250
"""A fit's record is flushed after whichever of the two comes first."""
FIRST_LOOK = 10
"""The batch after which the ranks first look at the clock."""

Entry = tuple[str, int, Number, Number]
"""A name, the batch's number, a value and its weight."""
_open: list["Logbook"] = []


@never_compiled
def log(name: str, value: Number | Mean | Sum) -> None:
    """From a callback, model or loss: record a number at this batch, in `history.logged[name]`.

    Ranks' values are averaged by their items, or as `Mean` or `Sum` say, and some ranks may leave it out.
    A validation's batches merge into one value, `valid_<name>`. It waits for no device and no rank.
    Outside a fit it does nothing.
    """
    if _open:
        with unwatched():  # it is no part of a loss that calls it
            _open[-1].add(name, value)


class Logbook:
    """What this rank has logged in one run, and not yet merged."""

    def __init__(self, record: Record, state: State, world: World) -> None:
        self.record, self.state, self.world = record, state, world
        self.in_batch = False
        self.prefix = "valid"  # of the names in the current validation pass
        self.entries: list[Entry] = []
        self.validation: list[Entry] = []
        self.turns: dict[str, int] = {}  # the turn that has logged each name in this batch
        self.sealed: dict[str, int] = {}  # the same, as of the latest forward pass
        self.next_look = FIRST_LOOK  # the iteration at which the ranks look at the clock
        self.flushed_at, self.flush_time = state.iteration, perf_counter()

    def as_current(self) -> AbstractContextManager[None]:
        """Make this the book that `log` writes to."""
        return pushed(_open, self)

    def begin_batch(self) -> None:
        self.in_batch, self.turns, self.sealed = True, {}, {}

    def seal(self) -> None:
        """After a forward pass. A closure or a checkpointed layer that computes a value again does not add to it."""
        self.sealed = dict(self.turns)

    def add(self, name: str, value: Number | Mean | Sum) -> None:
        state, world = self.state, self.world
        result = value if isinstance(value, Mean | Sum) else Mean(value)
        if not isinstance(name, str) or not is_one_number(result.value):
            raise ValueError(
                f"log takes a name and one number, but got {name!r} and {form_of(result.value)}. "
                "Reduce the value, e.g. with .mean(), or log each part under a name of its own."
            )
        stands_in = world.standing_in or (self.in_batch and state.stand_in)
        if stands_in or state.kind is not Kind.FIT:
            return
        weight: Number = state.n_items if self.in_batch else 1.0
        if isinstance(result, Sum):
            if world.alone and world.rank:  # every rank computes this on the whole batch
                return
            weight = SUMMED
        elif result.count is not None:
            weight = self._kept(result.count)
        entries = self.entries
        if self.in_batch and not state.train:
            name, entries = f"{self.prefix}_{name}", self.validation
        elif self.in_batch:
            if self.sealed.get(name, state.turn) != state.turn:
                name = f"{name}_{state.turn + 1}"
            if name in self.sealed:
                return
            self.turns[name] = state.turn
        entries.append((name, state.iteration, self._kept(result.value), weight))

    def add_all(self, values: Mapping[str, Number | Mean | Sum]) -> None:
        for name, value in values.items():
            self.add(name, value)

    @contextmanager
    def validating(self, prefix: str) -> Iterator[None]:
        """Around the pass over one validation set. Its values count only once it is complete."""
        self.prefix, self.validation = prefix, []
        yield
        self.entries += self.validation

    def is_flush_due(self) -> bool:
        """After a training batch, alike on all ranks: they follow rank 0's clock, and look at it seldom."""
        iteration = self.state.iteration
        if iteration < self.next_look:
            return False
        batches, seconds = iteration - self.flushed_at, perf_counter() - self.flush_time
        batches, seconds = self.world.broadcast((batches, seconds), what="the time since the record was flushed")
        due = seconds >= FLUSH_SECONDS or batches >= FLUSH_BATCHES
        interval = min(FLUSH_BATCHES, int(batches * FLUSH_SECONDS / seconds) + 1)
        self.next_look = iteration + (interval if due else max(1, interval - batches))
        return due

    def merge(self) -> None:
        """Move the entries into the record. All ranks call this together."""
        own: defaultdict[str, Series] = defaultdict(Series)
        for name, *entry in self.entries:
            own[name].add(*entry)  # type: ignore[arg-type]
        self.entries = []
        tables = {name: np.array([series.steps, series.values, series.weights]) for name, series in own.items()}
        # One rank also merges after a failure, when its world refuses any exchange.
        ranks = self.world.gather(tables, "the logged values") if self.world.size > 1 else [tables]
        for name in {name: None for rank in ranks for name in rank}:
            series = self.record.merged[f"log/{name}"]
            for step, value in _by_step(*np.hstack([rank[name] for rank in ranks if name in rank])):
                series.add(step, value)
        self.flushed_at, self.flush_time = self.state.iteration, perf_counter()

    def _kept(self, value: Number) -> Number:
        """The caller may go on to change a tensor in place."""
        number = as_number(value)
        return number.to(self.world.device, copy=True) if isinstance(number, Tensor) else number


def _by_step(steps: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Iterator[tuple[int, float]]:
    """For each step at which anything counted: the weighted mean, plus the sum."""
    counted = (weights > EMPTY_WEIGHT) | (weights == SUMMED)
    values, weights = values[counted], weights[counted]
    steps, places = np.unique(steps[counted], return_inverse=True)
    totals = np.bincount(places, np.maximum(weights, 0))
    shares = np.divide(weights, totals[places], out=np.ones_like(weights), where=weights != SUMMED)
    return zip(map(int, steps), np.bincount(places, values * shares).tolist())
