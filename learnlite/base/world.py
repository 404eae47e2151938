"""The ranks that work together. One process is a world of one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

from .swapping import pushed

T = TypeVar("T")
Number = float | Tensor
"""A float, or a scalar tensor that stays on its GPU so that the host need not wait for it."""


_current: list["World"] = []


class NeedsOtherRanks(RuntimeError):
    """Code that runs on one rank alone has called the collective that the message names."""


class World:
    """`learn.world`: the ranks that train together, and their collectives. All must make the same calls in order.

    `rank` counts from 0 to `size - 1`, `local_rank` does so on this host, `device` is where this
    rank computes, and `waited` adds up the seconds that it has spent waiting for the others.
    """

    rank = 0
    size = 1
    local_rank = 0
    waited = 0.0
    standing_in = False  # this rank has run out of items, and its batch counts for nothing
    sums_gradients = False  # `sum` or `gather_batch` has been part of a graph, so backward talks to the other ranks
    alone = False  # this rank calls the model without the others, so the model must not wait for them

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.asked_by: str | None = None  # "sum" or "gather_batch", whichever was called last
        # Without other ranks, this turns a value of this rank's batch into what those two give.
        self.over_all_ranks: Callable[[Any], Any] = _unchanged

    def as_current(self) -> AbstractContextManager[None]:
        """Make this the world that `current_world` finds."""
        return pushed(_current, self)

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device='{self.device}')"

    def sum(self, value: Any) -> Any:
        """The sum over all ranks of a number, array or tensor. Gradients flow through it."""
        self.asked_by = "sum"
        return self.over_all_ranks(value)

    def gather(self, value: T, what: str = "world.gather") -> list[T]:
        """Every rank's `value`, by rank. `what` names the wait in error messages."""
        return [value]

    def broadcast(self, value: T, source: int = 0, what: str = "world.broadcast") -> T:
        """The `value` of rank `source`."""
        return value

    def collect(self, values: list[T], what: str) -> list[list[T]]:
        """On rank 0, every rank's `values`, by rank; on the others, nothing. For what is too large for `gather`."""
        return [values]

    def on_rank_0(self, fn: Callable[[], T], what: str) -> T:
        """The result of `fn`, which rank 0 alone calls, as if there were no other ranks."""
        return fn()

    def any(self, flag: object) -> bool:
        """Whether `flag` is true on any rank."""
        return bool(self.union(int(bool(flag)), "world.any"))

    def barrier(self, what: str = "world.barrier") -> None:
        """Wait until every rank is here."""
        self.union(0, what)

    def any_of(self, flags: Sequence[bool], what: str) -> list[bool]:
        """For each of `flags`, whether it is true on any rank."""
        raised = self.union(sum(flag << i for i, flag in enumerate(flags)), what)
        return [bool(raised >> i & 1) for i in range(len(flags))]

    def all_equal(self, number: int, what: str) -> bool:
        """Whether all ranks have the same `number`, such as a hash."""
        bits = number % 2**64 << 64 | ~number % 2**64
        return self.union(bits, what) == bits

    def union(self, bits: int, what: str) -> int:
        """The bitwise or of `bits` over all ranks."""
        return bits

    def sum_numbers(self, amounts: Sequence[Number], what: str, on_host: int = 1) -> Sequence[Number]:
        """Each of `amounts` summed over all ranks. The first `on_host` are floats; no device is read."""
        return amounts

    def add(self, flat: Tensor, scale: float = 1.0) -> Tensor:
        """Overwrite a flat tensor with the sum over ranks of `scale` times it."""
        return flat.mul_(scale)

    def fail(self, error: BaseException) -> BaseException:
        """Release the other ranks after `error`, and return the error to raise on this one."""
        return error

    def require_same(self, facts: dict[str, Any], remedy: str) -> None:
        """Raise on every rank unless all hold equal `facts`."""
        first, *others = self.gather(facts, "the check that ranks match")
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"Ranks differ in {name}: {first.get(name)} on rank 0, "
                        f"{other.get(name)} on rank {rank}. {remedy}"
                    )


def current_world() -> World | None:
    """The world of the fit, `validate` or `get_preds` that is running."""
    return _current[-1] if _current else None


def _unchanged(value: T) -> T:
    return value
