"""How a whole batch's loss follows from its parts' traces: one process's arithmetic, on merged numbers."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...base.world import Number
from ..losses import EMPTY_WEIGHT, Mean, Sum
from .rules import ITEMS, Average, Constant, Count, Rule, Share, Total, Weight
from .trace import Key, Node, Trace, in_order, map_nodes
from .tracer import IN_PLACE

CPU = torch.device("cpu")


class Formula:
    """`template` is the trace of a whole batch, and `rules` say how each of its leaves merges.

    It holds for a batch whose merged numbers take the template's side at each of the `guards`.
    It is `settled` unless its trials saw few items, or numbers that would fit other rules too.
    """

    def __init__(self, template: Trace, rules: dict[Key, Rule], guards: list[Node], settled: bool) -> None:
        self.template, self.guards, self.settled = template, guards, settled
        self.nodes = in_order([template.root, *guards], rules)
        self.leaves = [(node, rules[node.key]) for node in self.nodes if node.key in rules]

    @property
    def summed(self) -> bool:
        """Whether the results of several batches add up."""
        return self._kind[0]

    @property
    def weight(self) -> Weight:
        """Otherwise, what they are averaged by."""
        return self._kind[1]

    @property
    def is_one_reduction(self) -> bool:
        """Whether each rank's own result, weighted, is all that is needed."""
        node, rule = self.leaves[0]
        return all(each is node or each is self.template.root for each in self.nodes) and (
            isinstance(rule, Average) or rule == Total()
        )

    def expects(self, part: Trace) -> bool:
        """Whether the Python numbers in a part behave as they did when the rules were found."""
        for node, rule in self.leaves:
            own = part.nodes.get(node.key)
            if own is None:
                continue
            if isinstance(rule, Count) and not rule.explains(own.value, part):
                return False
            if isinstance(rule, Average) and rule.weight.key is not None and rule.weight.key not in part.nodes:
                return False
            # A count can pass for a constant while it is zero, or held up at one.
            could_count = own.dtype is None and node.value in (0, 1) and own.value % 1 == 0
            if isinstance(rule, Constant) and could_count and own.value * rule.factor != node.value:
                return False
        return True

    def amounts(self, part: Trace | None) -> list[Number]:
        """What a part adds to the totals, with its gradients. None stands for a rank whose batch does not count."""
        amounts: list[Number] = []
        for node, rule in self.leaves:
            own = part.nodes.get(node.key) if part else None
            if part is not None and own is None and isinstance(rule, Share | Count):
                amounts += rule.amounts(0.0, part)  # it skipped the branch, and its items count all the same
            elif part is None or own is None:
                amounts += 0.0, 0.0
            else:
                value = own.value.reshape(()).double() if isinstance(own.value, Tensor) else own.value
                amounts += rule.amounts(value, part)
        return amounts

    def amounts_over(self, parts: Sequence[Trace], device: torch.device) -> list[Number]:
        """The sum of several parts' amounts."""
        if len(parts) < 2:
            return self.amounts(parts[0] if parts else None)
        columns = zip(*map(self.amounts, parts))
        return [sum(x.to(device) if isinstance(x, Tensor) else x for x in column) for column in columns]

    def weighted(self, value: Any, trace: Trace) -> Mean | Sum:
        """A batch's own result, with what it counts for among others."""
        if self.summed:
            return Sum(value)
        weight = self.weight.of(trace)
        return Mean(value, weight if self.is_one_reduction else weight + EMPTY_WEIGHT)

    def result_of(self, *parts: Trace) -> float:
        """The result of a batch that is made of `parts`, which hold floats."""
        return float(self.evaluate(self.amounts_over(parts, CPU), None, CPU)[self.template.root.key])

    def evaluate(self, totals: Sequence[Number], part: Trace | None, device: torch.device) -> dict[Key, Any]:
        """The whole batch's value of each node, from the parts' summed amounts and the constants of one `part`."""
        values = {}
        for (node, rule), total, weight in zip(self.leaves, totals[::2], totals[1::2]):
            own = part.nodes.get(node.key) if part else None
            values[node.key] = _typed(_merged(node, rule, total, weight, own), node, device)
        replay(self.nodes, values, device)
        return values

    @cached_property
    def _kind(self) -> tuple[bool, Weight]:
        """`summed` and `weight`, as the formula behaves on made-up parts.

        For `a.sum() + b.sum()`, one more part always adds the same. For `total / count`, two parts give the mean of
        their results weighted by `count`. For `a.mean() + b.mean()` no one weight fits, and items serve.
        """
        try:
            return self._try_made_up_parts()
        except (RuntimeError, ArithmeticError, IndexError, ValueError):  # its arithmetic takes only its own numbers
            return False, ITEMS

    def _try_made_up_parts(self) -> tuple[bool, Weight]:
        of = self.result_of

        def close(a: float, b: float) -> bool:
            return math.isclose(a, b, rel_tol=1e-4)

        if of(self._made_up(1, 0, zeros_become=0)) == 0:  # such as `output.sum() * 0` for a batch without labels
            return False, ITEMS
        first, similar, other = self._made_up(1, 0), self._made_up(7, 0), self._made_up(7, 1)
        once, twice = of(first), of(first, first)
        if not close(twice, once) and close(of(first, first, similar) - of(first, similar), twice - once):
            return True, ITEMS
        for weight in ITEMS, *(_weight_in(node, rule) for node, rule in self.leaves):
            a, b = float(weight.of(first)), float(weight.of(other))
            if a + b and close(of(first, other), (a * once + b * of(other)) / (a + b)):
                return False, weight
        return False, ITEMS

    def _made_up(self, size: int, proportions: int, zeros_become: int = 1) -> Trace:
        """A part whose numbers are unrelated, so that no weight fits by the chance of one batch.

        Its counts are `size` times those of any other with the same `proportions`, and its means are its own.
        """
        counts, means = random.Random(proportions), random.Random(size)
        part = Trace([], 0.0, counts.randint(100, 300) * size)
        part.nodes.clear()
        for node, rule in self.leaves:
            for key in node.key, _weight_in(node, rule).key:
                if key is not None and key not in part.nodes:
                    count = counts.randint(100, 900) * size
                    part.nodes[key] = Node(key, count, count=count)
            if isinstance(rule, Constant):  # one that is zero now, as a weight in its warm-up, will not stay so
                part.nodes[node.key] = replace(node, value=(node.value or zeros_become) / rule.factor)
            elif isinstance(rule, Average):
                part.nodes[node.key].value = means.uniform(1, 2) * size
            elif rule == Total(-1):
                part.nodes[node.key].value = 1 / part.nodes[node.key].count
        return part


def _weight_in(node: Node, rule: Rule) -> Weight:
    if isinstance(rule, Average):
        return rule.weight
    return rule.source if isinstance(rule, Count) else Weight(node.key)


def _merged(node: Node, rule: Rule, total: Number, weight: Number, own: Node | None) -> Any:
    merged = rule.finish(total, weight)
    if isinstance(rule, Count):  # where nothing was counted, the code's own stand-in for zero holds
        return _unless_zero(total, merged, node.value if own is None else own.value)
    if not isinstance(rule, Constant):
        return merged
    if own is None:
        return _unless_zero(weight, merged * rule.factor, node.value)
    value = own.value
    if isinstance(value, Tensor):
        value = value.detach().reshape(())
        if isinstance(merged, Tensor) and merged.requires_grad:
            value = value + (merged - merged.detach())
    return value if rule.factor == 1 else value * rule.factor


def _unless_zero(test: Number, value: Number, otherwise: Number) -> Number:
    if isinstance(test, Tensor):
        return torch.where(test != 0, value, otherwise)
    return value if test else otherwise


def _typed(value: Any, node: Node, device: torch.device) -> Any:
    """`value` in the type that it has in one process, so that the arithmetic on it is the same."""
    whole_number = isinstance(node.value, int) if node.dtype is None else not node.dtype.is_floating_point
    if whole_number and isinstance(value, float) and math.isfinite(value) and math.isclose(value, round(value)):
        value = round(value)
    if node.dtype is None:
        return value
    if not isinstance(value, Tensor):
        return torch.full(node.shape, value, dtype=node.dtype, device=device)
    if whole_number and value.is_floating_point():
        value = value.round()
    return value.to(node.dtype).reshape(node.shape)


def replay(nodes: Sequence[Node], values: dict[Key, Any], device: torch.device) -> Any:
    """Add to `values` those of `nodes` that it lacks, and return the last node's."""
    for node in nodes:
        if node.key not in values:
            values[node.key] = _replay(node, values, device)
    return values[nodes[-1].key]


def _replay(node: Node, values: dict[Key, Any], device: torch.device) -> Tensor:
    assert node.func is not None
    args = map_nodes(lambda operand: values[operand.key], node.args)
    kwargs = map_nodes(lambda operand: values[operand.key], node.kwargs)
    if node.name in ("to", "cuda", "cpu"):  # the template may name another rank's device
        result = args[0].to(node.dtype)
    else:
        name = getattr(node.func, "__name__", None)
        if (name is None or name in IN_PLACE) and isinstance(args[0], Tensor):
            args[0] = args[0].clone()
        result = node.func(*args, **kwargs)
    cut_off = not node.requires_grad and any(operand.requires_grad for operand in node.operands)
    return result.detach() if cut_off else result
