"""The shard of a loader that can only be read through, and the choice between that and a planned one."""

from collections.abc import Iterator
from itertools import islice
from time import perf_counter
from typing import Any

from torch.utils.data import IterableDataset

from ..base.output import say
from ..base.randomness import OwnRandomState, derive_seed
from ..base.torch_private import reads_as_torch_does, stop_loader_workers
from ..base.world import World
from .batches import digest
from .bunch import Loader, check_loader, is_own_share
from .own import MadeOnRank
from .shard import MARK, NOTHING, PlannedShard, Shard, unsharded
from .sheltered import start_reading

ADVICE_AFTER_SECONDS = 5.0


class StreamShard(Shard):
    """For a loader that can only be read through: a stream, a marked loader, or any other iterable."""

    def __init__(self, source: Loader, world: World, seed: int, train: bool, keep_all: bool) -> None:
        super().__init__(source, world, seed, train, keep_all)
        self.own = is_own_share(source)
        self.readers = 1 if self.own else world.size
        self.reading: Iterator[Any] | None = None
        self.ahead: tuple[Any, list[bool]] | None = None
        self.may_advise = self.readers > 1 and world.rank == 0
        self.seconds = self.seconds_reading = 0.0  # of all steps but each pass's first, which starts the loader
        world.require_same({"whether the loader is marked": self.own}, MARK)
        try:
            whole, partial = divmod(len(source), self.readers)  # type: ignore[arg-type]
            steps: Any = whole + (partial > 0 and not self.drops_last)
        except (TypeError, NotImplementedError):
            steps = None
        lengths = world.gather(steps, "the loader's length")
        self.n_steps = None if None in lengths else max(lengths)

    def __iter__(self) -> Iterator[Any]:
        groups = self._groups(0)
        return (batch for group in groups if (batch := self._take(group)) is not NOTHING)

    def start(self, epoch: int, position: int = 0) -> None:
        super().start(epoch, position)
        self.first_step = -(-position // self.readers)
        self.groups = self._groups(position)
        self.ahead = None
        self.checked = self.readers == 1  # that all ranks read the same stream

    def at_last_step(self) -> bool:
        self.ahead = self.ahead or self._advance()
        return not self.ahead[1][0]

    def close(self) -> None:
        if not getattr(self.source, "persistent_workers", False):  # those belong to the user's loader
            stop_loader_workers(self.reading)

    def _own_steps(self) -> Iterator[tuple[Any, int]]:
        while True:
            batch, (anyone, self.anyone_idle) = self.ahead or self._advance()
            self.ahead = None
            if not anyone:
                break
            self.position += self.readers
            yield batch, 0
        if self.train and not self.position:
            raise ValueError(
                f"The training loader gave no step for {self.world.size} rank(s): it is empty, or holds "
                "less than one global batch and drops it. Use a smaller batch size, or drop_last=False."
            )

    def _advance(self) -> tuple[Any, list[bool]]:
        """This rank's next batch, whether any rank has one, and whether any has none."""
        asked = perf_counter()
        group = next(self.groups, [])
        if self.may_advise:
            self._advise_if_slow(asked)
        if not self.checked:
            self.checked = True
            self.world.require_same(
                {"the first batches of a stream (by checksum)": digest(group)},
                f"It shards itself by rank, or has a random generator of its own that needs a seed. {MARK}",
            )
        batch = self._take(group)
        return batch, self.world.any_of([batch is not NOTHING, batch is NOTHING], "the next batch")

    def _advise_if_slow(self, asked: float) -> None:
        now = perf_counter()
        if self.checked:
            self.seconds += now - self.last_read
            self.seconds_reading += now - asked
        self.last_read: float = now
        if self.seconds > ADVICE_AFTER_SECONDS and self.seconds_reading > self.seconds / 2:
            self.may_advise = False
            say(
                f"The ranks wait for data {self.seconds_reading / self.seconds:.0%} of the time, and each of the "
                f"{self.readers} reads the whole stream. With own_share(fn), fn(rank, size) makes a loader of its part."
            )

    def _take(self, group: list[Any]) -> Any:
        place = 0 if self.own else self.world.rank
        return group[place] if place < len(group) else NOTHING

    def _groups(self, skip: int) -> Iterator[list[Any]]:
        """One step's batches at a time, read under a random state that the model does not disturb."""
        random_state = OwnRandomState(derive_seed(self._order_seed(), self.own and self.world.rank))
        with random_state.in_force():
            self.reading = start_reading(self.source)
            batches = islice(self.reading, skip, None)
        while True:
            with random_state.in_force():
                group = list(islice(batches, self.readers))
            random_state.drop_unused_accelerators()
            if len(group) < (self.readers if self.drops_last else 1):
                return
            yield group


def make_shard(loader: Loader, world: World, seed: int, train: bool, keep_all: bool = False) -> Shard:
    """Shard `loader` over `world`. `keep_all` overrides `drop_last`. All ranks call this together."""
    source: Any = unsharded(loader)
    if isinstance(source, MadeOnRank):
        check_loader(source.loader(), "What the function of own_share returns")
    check_loader(source, "The loader")
    plain = reads_as_torch_does(source) and not isinstance(source.dataset, IterableDataset)
    kind = PlannedShard if plain and not is_own_share(source) else StreamShard
    return kind(source, world, seed, train, keep_all)
