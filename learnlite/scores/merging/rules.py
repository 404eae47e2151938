"""The ways in which one number of a whole batch can follow from the same number of its parts.

Each rule asks every part for two amounts. Summed over the parts, they give the whole batch's number.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...base.world import Number
from ..losses import as_number, ratio
from .torch_losses import CLASS_LOSSES
from .trace import Key, Node, Trace

Amounts = tuple[Number, Number]


@dataclass(frozen=True)
class Weight:
    """A number that adds up over parts: a node's value or count, or without a `key` the items."""

    key: Key | None = None
    counted: bool = False

    def of(self, part: Trace) -> Number:
        if self.key is None:
            return part.items
        node = part.nodes.get(self.key)
        if node is None:
            return 0.0
        return as_number(node.count if self.counted else node.value)


ITEMS = Weight()


@dataclass(frozen=True)
class Total:
    """The sum of the parts' numbers, each raised to `power`: 1 for a sum, 2 for a norm, -1 for one over a count."""

    power: int = 1

    def amounts(self, value: Number, part: Trace) -> Amounts:
        if self.power == -1:
            return ratio(1.0, value), 0.0
        return value * value if self.power == 2 else value, 0.0

    def finish(self, total: Number, _: Number) -> Number:
        if self.power == -1:
            return ratio(1.0, total)
        if self.power == 1:
            return total
        # As torch's norm, with a gradient of zero at zero.
        return total.clamp(min=1e-300).sqrt() if isinstance(total, Tensor) else math.sqrt(total)


@dataclass(frozen=True)
class Average:
    """The parts' numbers, averaged by `weight`."""

    weight: Weight = ITEMS

    def amounts(self, value: Number, part: Trace) -> Amounts:
        weight = self.weight.of(part)
        if isinstance(value, Tensor):  # a mean of nothing is NaN, and its gradient must still arrive as zero
            if isinstance(weight, Tensor) or not weight:
                value = torch.where(value.new_ones((), dtype=torch.bool) * (weight != 0), value, 0.0)
            return value * weight, weight
        return value * weight if weight else 0.0, weight

    def finish(self, total: Number, weight: Number) -> Number:
        if not isinstance(total, Tensor):
            return ratio(total, weight)
        empty = weight == 0
        mean = total / (weight + empty)
        if isinstance(empty, Tensor):
            return mean + torch.where(empty, math.nan, 0.0)
        return mean + (math.nan if empty else 0.0)


@dataclass(frozen=True)
class Constant(Average):
    """It does not depend on the batch, so each part keeps its own. `factor` undoes a scaling by the number of ranks."""

    factor: float = 1.0


@dataclass(frozen=True)
class Share(Average):
    """An average over items that is zero in a part whose code skipped it, as `mask.mean()` under `if mask.any()`."""


@dataclass(frozen=True)
class Count:
    """A Python number that is `scale * source + offset`, and anything up to one where `source` is zero."""

    source: Weight
    scale: float = 1.0
    offset: float = 0.0

    def amounts(self, value: Number, part: Trace) -> Amounts:
        return self.source.of(part), 0.0

    def finish(self, total: Number, _: Number) -> Number:
        return self.scale * total + self.offset

    def explains(self, value: float, part: Trace) -> bool:
        """Whether a part's number follows from its own source."""
        source = float(self.source.of(part))  # which the user's code has read from the device before
        return math.isclose(value, self.finish(source, 0.0), rel_tol=1e-12) if source else 0 <= value <= 1


Rule = Total | Average | Count


def candidates(node: Node, whole: Trace, parts: list[Trace]) -> Iterator[Rule]:
    """The rules that may hold for `node`, the likeliest first."""
    own = [part.nodes[node.key] for part in parts if node.key in part.nodes]
    if node.dtype is None and node is not whole.root:
        counts = list(_counts(node, whole))
        # Where nothing was counted, `total / max(1, n)` and `total / (n + 1e-6)` look like divisions by a constant.
        if node.name == "div" and (node.value == 1 or node.value < 0.01):
            yield from counts
        yield Constant()
        yield from counts
        yield from (Total(), Total(-1), Average(), Share(), Count(ITEMS, node.value / max(whole.items, 1)))
        return
    if node.count and [each.count for each in own] == [node.count] * len(parts):  # as many values, whatever the batch
        yield Constant()
    if node.reduction == "sum":
        yield Total()
    if node.reduction == "mean":
        yield Average(Weight(node.key, counted=True))
    for other in whole.nodes.values():
        if other is not node and other.reduction == "sum" and not other.requires_grad and other.value > 0:
            yield Average(Weight(other.key))
    yield from (Average(), Average(Weight(node.key, counted=True)), Total(), Total(2), Constant(), Share())


def _counts(node: Node, whole: Trace) -> Iterator[Count]:
    escapes = [Weight(each.key) for each in whole.escapes if each is not node]
    for source in escapes:
        offset = node.value - source.of(whole)
        if offset == 1 and not source.of(whole):
            yield Count(source)
        if 0 <= offset <= 1:
            yield Count(source, offset=offset)
    # torch's class losses count on the device, where the host could not compare the count.
    reductions = [each for each in whole.nodes.values() if each.reduction and each.name not in CLASS_LOSSES]
    for source in *escapes, *(Weight(each.key, counted=True) for each in reductions):
        yield Count(source, node.value / source.of(whole) if source.of(whole) else 1.0)
