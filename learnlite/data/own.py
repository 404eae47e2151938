"""The loader of `own_share(fn)`, which each rank makes for itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from ..base.randomness import private_random_state
from ..base.world import World, current_world
from .sheltered import start_reading

# Not on the objects, which are sent to ranks and described for checkpoints. A world lasts for one call.
_made: "WeakKeyDictionary[World, dict[MadeOnRank, Any]]" = WeakKeyDictionary()


class MadeOnRank:
    """Stands for `make(rank, size)` of the world at work, and outside work for `make(0, 1)`."""

    learnlite_own_share = True

    def __init__(self, make: Callable[[int, int], Iterable[Any]]) -> None:
        self.make = make

    def loader(self) -> Any:
        """This rank's, made at the first use in each call."""
        world = current_world()
        made = _made.setdefault(world, {}) if world else {}
        if self not in made:
            with private_random_state(0):  # a random split inside `make` must be the same on all ranks, and each time
                made[self] = self.make(world.rank, world.size) if world else self.make(0, 1)
        return made[self]

    def __iter__(self) -> Iterator[Any]:
        return start_reading(self.loader())

    def __len__(self) -> int:
        return len(self.loader())

    def __getattr__(self, name: str) -> Any:
        """A look at an attribute makes no loader, which may be slow or work on the ranks only."""
        world = current_world()
        if name.startswith("_") or not world or self not in _made.get(world, ()):
            raise AttributeError(f"An own_share(fn) loader has a {name} only during work, if what fn makes has one.")
        return getattr(self.loader(), name)
