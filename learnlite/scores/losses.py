"""What a loss or metric counts for: it is a mean over some count, or a sum."""

import math
from typing import Any

from torch import Tensor

from ..base.device import keeps_numbers
from ..base.world import Number

EMPTY_WEIGHT = 1e-30
"""The weight of a batch with nothing to count whose loss may still have a gradient, as from a penalty."""


class Mean:
    """Return `Mean(value, count)` from a loss or metric to say what it averages over.

    Ranks and accumulated batches are then weighted by `count`, e.g. `Mean(error / n, n)` for `n` unmasked pixels.
    Without a count, you accept an average of the ranks' own values by their items, as under plain DDP.
    """

    def __init__(self, value: Any, count: Any = None) -> None:
        self.value, self.count = value, count

    def __repr__(self) -> str:
        return f"Mean({self.value!r}, {self.count!r})"


class Sum:
    """Return `Sum(value)` from a loss or metric that adds up over the batch: ranks are then added too."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Sum({self.value!r})"


def with_count(result: Any, items: int) -> Mean | Sum:
    """`result` as a `Sum`, or as a `Mean` that has a count: `items`, unless it says another."""
    if not isinstance(result, Mean | Sum):
        return Mean(result, items)
    return Mean(result.value, items) if isinstance(result, Mean) and result.count is None else result


def is_one_number(value: object) -> bool:
    """Whether this is a number, or a tensor or array that holds one."""
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1


def form_of(value: object) -> str:
    """For an error message: the shape of a value, or else its type."""
    shape = getattr(value, "shape", None)
    return type(value).__name__ if shape is None else f"shape {tuple(shape)}"


def as_number(value: Any) -> Number:
    """A float, unless reading it would make the host wait for a GPU."""
    if not isinstance(value, Tensor):
        return float(value)
    return value.detach().reshape(()).double() if keeps_numbers(value.device) else float(value.item())


def weigh(value: Number, weight: Number) -> Number:
    """`value * weight`, and zero at weight zero even if the value is NaN."""
    if isinstance(weight, Tensor):
        return (value * weight).masked_fill_(weight == 0, 0.0)
    return value * weight if weight else 0.0


def ratio(part: Number, whole: Number, empty: float = math.nan) -> Number:
    """`part / whole`, or `empty` if the whole is zero."""
    if isinstance(whole, Tensor):
        return (part / whole).masked_fill_(whole == 0, empty)
    return part / whole if whole else empty


def weight_of(result: Mean | Sum, items: int) -> Number:
    """What `result` counts for in a batch of `items`; a stand-in has none."""
    if not items:
        return 0.0
    if isinstance(result, Sum):
        return 1.0
    return as_number(items if result.count is None else result.count)
