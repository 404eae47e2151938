"""This rank's view of a learner's loaders, and how far training has read."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ..data.bunch import Loader
from ..data.plan import generators
from ..data.shard import PlannedShard, Shard
from ..data.stream import make_shard
from .carried import may_carry_state, must_keep_every_row
from .position import Position
from .strategy import Mismatch

if TYPE_CHECKING:
    from ..learner import Learner


class Loaders:
    """Shards are made at first use, again when a callback has replaced a loader, and closed then or by `exits`."""

    def __init__(self, learn: "Learner", position: Position, exits: ExitStack) -> None:
        self.learn, self.position = learn, position
        self.resume_at = 0  # the place in the epoch's order from which the next training pass goes on
        self._shards: dict[str | None, Shard] = {}  # by the name of a validation set; None for training
        self._open: list[Shard] = []
        exits.callback(self._close_all)

    @property
    def train(self) -> Shard:
        """The shard of `data.train_dl`."""
        return self._current(self.learn.data.train_dl, None)

    @property
    def valid(self) -> dict[str, Shard]:
        """The shards of the validation sets, by name."""
        return {name: self._current(loader, name) for name, loader in self.learn.data.valid_dls.items()}

    def open_all(self) -> list[Shard]:
        """Shard all loaders now, so that a mistake in any shows before the first batch."""
        return [self.train, *self.valid.values()]

    def open(self, loader: Loader, train: bool = False, keep_all: bool = False) -> Shard:
        """Shard any loader until the run ends. All ranks call this together."""
        shard = make_shard(loader, self.learn.world, self.learn.seed, train, keep_all)
        shard.keep_rows = may_carry_state(self.learn.bare_model)
        shard.two_or_more = train and not must_keep_every_row(self.learn.bare_model)
        after_a_fit = self.learn.epochs_seen and not self.learn.optimizers.in_fit
        if after_a_fit and getattr(loader, "dataset", None) is self.learn.data.train_ds:
            shard.rewind()
        self._open.append(shard)
        return shard

    def state_dict(self) -> dict[str, Any]:
        """In mid-epoch, the generators' state is that of the epoch's start, from which its order is drawn again."""
        loader = self.learn.data.train_dl
        state: dict[str, Any] = {
            "epochs": self.learn.epochs_seen - self.position.midway,
            "position": self.resume_at,
            "generators": [generator.get_state() for generator in generators(loader)],
            "ranks": self.learn.world.size,
            "batch_size": getattr(loader, "batch_size", None),
        }
        if self.position.midway:
            state.update(position=self.train.position, generators=self.train.generators_at_start)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = self._position_from(state)
        if state["epochs"] > self.learn.epochs_seen:
            self.train.replay(range(self.learn.epochs_seen, state["epochs"]))
        for generator, saved in zip(generators(self.learn.data.train_dl), state["generators"]):
            generator.set_state(saved)
        self.learn.epochs_seen, self.resume_at = state["epochs"], position

    def _position_from(self, state: dict[str, Any]) -> int:
        """A plan's position counts items, and a stream's counts batches."""
        shard, position, ranks = self.train, state["position"], self.learn.world.size
        if not position or isinstance(shard, PlannedShard):
            return position
        before, now = state["batch_size"], getattr(shard, "batch_size", None)
        if before == now and (state["ranks"] == ranks or not shard.own):
            return position
        in_order = not shard.own and getattr(shard, "num_workers", 0) <= 1  # workers take turns by the batch
        if in_order and before and now and position * before % now == 0:
            return position * before // now
        raise Mismatch(
            "was made in mid-epoch of a stream or an own_share loader. Resume with the same ranks and batch size"
        )

    def _current(self, loader: Loader, name: str | None) -> Shard:
        known = self._shards.get(name)
        if known is None or (loader is not known and loader is not known.source):
            if known is not None and not self.position.midway:  # in mid-epoch it may still be read
                known.close()
                self._open.remove(known)
            known = self._shards[name] = self.open(loader, train=name is None)
        return known

    def _close_all(self) -> None:
        while self._open:
            self._open.pop().close()
