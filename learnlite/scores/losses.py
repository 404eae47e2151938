"""The weighting rule: a loss is a mean over some count, or a sum, and ranks are merged accordingly."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.device import keeps_numbers
from ..base.world import Number

SCALINGS = ("mul", "rmul", "div", "truediv")


class Mean:
    """Return `Mean(value, count)` from a loss or metric that averages over something other than items.

    Ranks and accumulated batches are then weighted by `count`, e.g. `Mean(error / n, n)` for `n` unmasked pixels.
    """

    def __init__(self, value: Any, count: Any) -> None:
        self.value, self.count = value, count

    def __repr__(self) -> str:
        return f"Mean({self.value!r}, {self.count!r})"


class Sum:
    """Return `Sum(value)` from a loss or metric that adds up over the batch: ranks are then added too."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Sum({self.value!r})"


def as_number(value: Any) -> Number:
    """A float, unless reading it would make the host wait for a GPU."""
    if not isinstance(value, Tensor):
        return float(value)
    return value.detach().reshape(()).double() if keeps_numbers(value.device) else float(value.item())


def weigh(value: Number, weight: Number) -> Number:
    """`value * weight`, and zero at weight zero even if the value is NaN."""
    if isinstance(weight, Tensor):
        return torch.where(weight != 0, value * weight, 0.0)
    return value * weight if weight else 0.0


def ratio(part: Number, whole: Number, empty: float = math.nan) -> Number:
    """`part / whole`, or `empty` if the whole is zero."""
    if isinstance(whole, Tensor):
        return torch.where(whole != 0, part / whole, empty)
    return part / whole if whole else empty


def weight_of(result: Mean | Sum, items: int) -> Number:
    """What `result` counts for in a batch of `items`; a stand-in has none."""
    if not items:
        return 0.0
    return 1.0 if isinstance(result, Sum) else as_number(items if result.count is None else result.count)


class _Watch(TorchFunctionMode):
    """Notes calls of torch's losses, however deep in modules, partials or lambdas they are made."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if kwargs and "reduction" in kwargs:
            self.calls.append((result, func is F.cross_entropy or func is F.nll_loss, args, kwargs))
        elif self.calls and args and args[0] is self.calls[-1][0] and args[0].ndim == 0:
            # A mean that is scaled is still one. A sum that is scaled may have been made a mean.
            name, call = getattr(func, "__name__", "").strip("_"), self.calls[-1][1:]
            scaled = name in SCALINGS and call[2]["reduction"] == "mean" and isinstance(args[-1], int | float)
            if scaled or name in ("mean", "sum", "float", "double"):
                self.calls.append((result, *call))
        return result


class LossReader:
    """Calls the user's loss code, and works out how its result was reduced."""

    def __init__(self) -> None:
        # Watching a whole forward pass has a price, so it stops where it finds nothing.
        self.unwatched: set[int] = set()

    def __call__(self, fn: Callable[..., Any], *args: Any, whole_forward: bool = False) -> Any:
        """`fn(*args)`, with the loss (the first part, if it is a tuple) as a `Mean` or `Sum`."""
        watch = _Watch()
        if id(fn) in self.unwatched:
            result = fn(*args)
        else:
            with watch:
                result = fn(*args)
        loss, *rest = result if whole_forward and type(result) in (tuple, list) else (result,)
        for value, *call in watch.calls:
            if value is loss:
                loss = _reduction(loss, *call)
                break
        else:
            if whole_forward:
                self.unwatched.add(id(fn))
            if not isinstance(loss, Mean | Sum):
                loss = Mean(loss, None)
        if not isinstance(loss.value, Tensor) or loss.value.numel() != 1:
            shape = getattr(loss.value, "shape", None)
            got = type(loss.value).__name__ if shape is None else f"shape {tuple(shape)}"
            raise ValueError(f"The loss must be a tensor with one value, but got {got}. Reduce it, e.g. with .mean().")
        return (loss, *rest) if whole_forward else loss


def _reduction(loss: Tensor, over_classes: bool, args: Any, options: dict[str, Any]) -> Mean | Sum:
    if options["reduction"] == "sum" or options.get("size_average") is False:
        return Sum(loss)
    if not over_classes:
        return Mean(loss, None)
    output, target = args[:2]
    if target.is_floating_point():  # class probabilities
        return Mean(loss, target.numel() // output.shape[min(1, output.ndim - 1)])
    ignored, class_weights = options["ignore_index"], options["weight"]
    if class_weights is not None:
        kept = target != ignored
        return Mean(loss, (class_weights[target.long() * kept] * kept).sum())
    if target.is_cpu:  # NumPy counts a small batch several times faster
        return Mean(loss, target.numel() - np.count_nonzero(target.numpy() == ignored))
    return Mean(loss, (target != ignored).sum())
