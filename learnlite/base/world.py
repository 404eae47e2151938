"""The ranks that work together. One process is a world of one."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Number = float | Tensor
"""A float, or a scalar tensor that stays on its GPU so that the host need not wait for it."""


class World:
    """Who takes part in the work, and how they talk. Every rank must make the same calls in order.

    `rank` counts from 0 to `size - 1`, `local_rank` does so on this host, `device` is where this
    rank computes, and `waited` adds up the seconds that it has spent waiting for the others.
    """

    rank = 0
    size = 1
    local_rank = 0
    waited = 0.0
    standing_in = False  # this rank has run out of items, and its batch counts for nothing
    alone = False  # this rank calls the model without the others, so the model must not wait for them

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device='{self.device}')"

    def sum(self, value: Any) -> Any:
        """The sum over all ranks of a number, array or tensor. Gradients flow through it."""
        return value

    def gather(self, value: T, what: str = "world.gather") -> list[T]:
        """Every rank's `value`, by rank. `what` names the wait in error messages."""
        return [value]

    def broadcast(self, value: T, source: int = 0, what: str = "world.broadcast") -> T:
        """The `value` of rank `source`."""
        return value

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

    def union(self, bits: int, what: str) -> int:
        """The bitwise or of `bits` over all ranks."""
        return bits

    def sum_numbers(self, amounts: Sequence[Number], what: str) -> Sequence[Number]:
        """Each of `amounts` summed over all ranks. The first stays on the host; no device is read."""
        return amounts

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
