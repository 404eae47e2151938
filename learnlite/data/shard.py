"""One rank's view of a loader. All ranks walk the same batches, and take one each per step."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

from ..base.randomness import derive_seed, private_random_state
from ..base.world import World
from . import plan as plans
from .batches import count_items, cpu_copy
from .bunch import Loader
from .fetch import Fetcher

MARK = "If each rank holds its own share, mark the loader with own_share(loader)."
NOTHING: Any = object()


class Shard:
    """Stands in for a loader: iterating gives this rank's batches, and other attributes are the loader's."""

    def __init__(self, source: Loader, world: World, seed: int, train: bool, keep_all: bool) -> None:
        self.source, self.world, self.seed, self.train = source, world, seed, train
        self.drops_last = not keep_all and bool(getattr(source, "drop_last", False))
        self.epoch = 0
        self.position = 0  # how far all ranks have come in this epoch; `start` can go on from there
        self.n_steps: int | None = None
        self.first_step = 0
        self.keep_rows = False  # the model carries state for each row of its batch
        self.two_or_more = train  # items for each rank, where a short batch allows it
        self.anyone_idle = False  # in the current step
        self.keys: np.ndarray | None = None  # the dataset indices of the current batch, if known

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __len__(self) -> int:
        if self.n_steps is None:
            raise TypeError("This loader has no length.")
        return self.n_steps

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def start(self, epoch: int, position: int = 0) -> None:
        """Get ready for a pass. All ranks call this together."""
        self.epoch, self.position = epoch, position
        self.generators_at_start = [generator.get_state() for generator in plans.generators(self.source)]
        for sampler in plans.sampler_chain(self.source):
            _set_epoch(sampler, epoch)
        dataset = getattr(self.source, "dataset", None)
        if self.train or not isinstance(dataset, IterableDataset):  # a stream's rows could not be put back in order
            _set_epoch(dataset, epoch)

    def rewind(self) -> None:
        """Put a stream that a fit has read back to its first epoch."""
        if isinstance(dataset := getattr(self.source, "dataset", None), IterableDataset):
            _set_epoch(dataset, 0)

    def steps(self) -> Iterator[tuple[Any, int]]:
        """The pass, as batches and their item counts. A rank that has run out gets a stand-in with count 0."""
        spare = NOTHING
        for step, (batch, fetched) in enumerate(self._own_steps()):
            if step == 0:
                spare = self._lend(batch)
            if batch is NOTHING:
                yield spare, 0
            else:
                spare = batch
                yield batch, count_items(batch, fetched)

    def at_last_step(self) -> bool:
        """Whether the current step ends the pass. All ranks call this together."""
        raise NotImplementedError

    def item_keys(self) -> np.ndarray | None:
        """The current batch's indices, if the loader collates any list of them into a batch."""
        return None if getattr(self.source, "batch_sampler", None) is None else self.keys

    def replay(self, epochs: range) -> None:
        """Bring a sampler that keeps its own random state to where these epochs would have left it."""

    def close(self) -> None:
        """End any loader workers that were started."""

    def _own_steps(self) -> Iterator[tuple[Any, int]]:
        raise NotImplementedError

    def _lend(self, batch: Any) -> Any:
        """A batch from a rank that has one, if any rank starts the pass without."""
        having = self.world.gather(batch is not NOTHING, "the first batch")
        if all(having):
            return batch
        lender = having.index(True)
        return self.world.broadcast(cpu_copy(batch) if self.world.rank == lender else None, lender)

    def _order_seed(self) -> int:
        return derive_seed(self.seed, "order", self.train, self.epoch)


class PlannedShard(Shard):
    """For a loader with a sampler: the indices are drawn up front, and a rank loads only its own."""

    source: DataLoader[Any]

    def __init__(self, source: DataLoader[Any], world: World, seed: int, train: bool, keep_all: bool) -> None:
        super().__init__(source, world, seed, train, keep_all)
        self.size = plans.batch_size(source)
        if self.size:
            self.drops_last = not keep_all and source.batch_sampler.drop_last  # type: ignore[union-attr]
        self.fetcher = Fetcher(source, world.rank, world.size)
        self.draw_checked = False
        if world.size > 1:
            world.require_same(_describe(source), f"Build the data from one seed on all ranks. {MARK}")
        sampler = plans.whole_sampler(source)
        if hasattr(sampler, "__len__"):
            whole, partial = divmod(len(sampler), (self.size or 1) * world.size)
            self.n_steps = whole + (partial > 0 and not self.drops_last)
            self._refuse_if_empty(len(sampler))

    def __iter__(self) -> Iterator[Any]:
        fetcher = Fetcher(self.source, self.world.rank, self.world.size)
        return fetcher.read(self._cut(self._draw(), 0), self._order_seed())

    def start(self, epoch: int, position: int = 0) -> None:
        super().start(epoch, position)
        drawn = self._agree_on(self._draw())
        self.plan = self._cut(drawn, position)
        self.n_steps = (self._cut(drawn, 0) if position else self.plan).steps(self.world.size)
        self.first_step = max(0, self.n_steps - self.plan.steps(self.world.size))
        self._refuse_if_empty(len(drawn.keys))

    def at_last_step(self) -> bool:
        return self.position == self.plan.edges[-1]

    def replay(self, epochs: range) -> None:
        if plans.is_stateless(self.source):
            return
        for epoch in epochs:
            Shard.start(self, epoch)
            self._draw()

    def close(self) -> None:
        self.fetcher.close()

    def _own_steps(self) -> Iterator[tuple[Any, int]]:
        plan, ranks = self.plan, self.world.size
        batches, spans = self.fetcher.read(plan, self._order_seed()), plan.spans(self.world.rank, ranks)
        batched, last = self.source.batch_sampler is not None, len(plan.edges) - 1
        for step in range(plan.steps(ranks)):
            start, end = next(spans, (0, 0))
            self.keys = plan.keys[start:end]
            self.position = int(plan.edges[min((step + 1) * ranks, last)])
            self.anyone_idle = (step + 1) * ranks > last
            if not end:
                yield NOTHING, 0
            else:
                yield next(batches), end - start if batched else 0

    def _draw(self) -> plans.Plan:
        with private_random_state(self._order_seed()):
            return plans.draw(self.source)

    def _cut(self, drawn: plans.Plan, start: int) -> plans.Plan:
        if not self.size:
            return plans.Plan(drawn.keys, drawn.edges[drawn.edges >= start])
        edges = plans.cut(
            start, len(drawn.keys), self.size, self.world.size, self.drops_last, self.two_or_more, self.keep_rows
        )
        return plans.Plan(drawn.keys, edges)

    def _agree_on(self, own: plans.Plan) -> plans.Plan:
        """Rank 0's draw. Others differ from it only if the sampler has randomness of its own."""
        world = self.world
        if world.size == 1:
            return own
        if len(set(world.gather((plans.checksum(own.keys), plans.checksum(own.edges)), "the item order"))) == 1:
            return own
        shared = world.broadcast(own, what="the item order")
        sampler = plans.sampler_chain(self.source)[-1]
        if not self.draw_checked and not isinstance(sampler, RandomSampler | WeightedRandomSampler):
            # Shares of one set have at most a padding item in common.
            mine = np.unique(own.keys) if own.keys.dtype != object else np.empty(0)
            if world.any(len(mine) > 1 and np.isin(mine, shared.keys).sum() <= 1):
                raise ValueError(f"{type(sampler).__name__} gives each rank other items. {MARK}")
        self.draw_checked = True
        return shared

    def _refuse_if_empty(self, items: int) -> None:
        if not self.train or self.n_steps:
            return
        if not items:
            raise ValueError("The training loader is empty: it has 0 items. Check the dataset and its sampler.")
        raise ValueError(
            f"The training set has {items} items, fewer than one batch of {self.size} on each of "
            f"{self.world.size} rank(s) ({(self.size or 1) * self.world.size}), and drop_last drops them all. "
            "Use a smaller batch size, or drop_last=False."
        )


def unsharded(loader: Loader) -> Loader:
    """The user's own loader, for which a shard may stand."""
    return loader.source if isinstance(loader, Shard) else loader


def _set_epoch(owner: object, epoch: int) -> None:
    if set_epoch := getattr(owner, "set_epoch", None):
        set_epoch(epoch)


def _describe(loader: DataLoader[Any]) -> dict[str, Any]:
    """What must match on all ranks for one list of indices to mean the same items everywhere."""
    splits, parts = [], [loader.dataset, *plans.sampler_chain(loader)]
    for part in parts:
        if hasattr(part, "indices") and type(part).__module__.startswith("torch."):
            splits.append(plans.checksum(part.indices))
        inner = getattr(part, "__dict__", {})
        parts += [x for x in (inner.get("dataset"), *inner.get("datasets", ())) if hasattr(x, "__getitem__")]
    return {
        "the length of the dataset": len(loader.dataset) if hasattr(loader.dataset, "__len__") else None,
        "the batch size": plans.batch_size(loader),
        "the split of the dataset (random_split or Subset, by checksum)": splits,
    }
