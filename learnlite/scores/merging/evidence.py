"""Find the rules of a formula, and check them, from trials in which a loss ran on a batch and on its parts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .formula import Formula
from .rules import Average, Constant, Count, Rule, Share, Total, Weight, candidates
from .trace import Key, Node, Trace, in_order

ENOUGH_ITEMS = 16
"""Among fewer, a loss that compares items may find none to compare, so the check is made again later."""


class Unmergeable(Exception):
    """No rule gives a whole batch's number from its parts'. The message goes on from the name of the loss."""


@dataclass
class Trial:
    """The traces of `repeats` copies of a `whole` batch hold the same items as those of the `parts`."""

    whole: Trace
    parts: list[Trace]
    repeats: int = 1
    items: int = 0  # different ones, if no other trial has had them
    tolerance: float = 0.0
    noisy: set[Key] = field(default_factory=set)  # these differ even between two runs on the whole batch
    ranks_summed: int = 0  # over how many ranks the loss calls `world.sum`, if it does

    def agrees(self, key: Key, rule: Rule) -> bool:
        """Whether `rule` gives the whole batch's number. A trial that never computed it has no objection."""
        node = self.whole.nodes.get(key)
        if node is None or key in self.noisy:
            return True
        own = [(part.nodes[key], part) for part in self.parts if key in part.nodes]
        if node.value is None or any(each.value is None for each, _ in own):  # several numbers, stacked
            return False
        if isinstance(rule, Constant):
            known = bool(own) or node.dtype is None
            return known and all(self._close(each.value * rule.factor, node.value, node) for each, _ in own)
        if isinstance(rule, Count):
            if not all(rule.explains(each.value, part) for each, part in [*own, (node, self.whole)]):
                return False
            return bool(sum(map(rule.source.of, self.parts)) == rule.source.of(self.whole) * self.repeats)
        if isinstance(rule, Share):
            own += [(Node(key, 0.0), part) for part in self.parts if key not in part.nodes]
        expected = node.value if self.repeats == 1 else _merged(rule, [(node, self.whole)] * self.repeats)
        return self._close(_merged(rule, own), expected, node)

    def require_result(self, formula: Formula) -> None:
        """The last word has the formula as a whole: from the parts, it must give the whole batch's result."""
        root = self.whole.root
        try:
            result = formula.result_of(*self.parts)
        except Exception as error:
            raise Unmergeable(f"its arithmetic could not be done again ({error!r})") from None
        # Each leaf may be off by the tolerance, and the arithmetic may cancel much of their size.
        size = max(abs(node.value) + node.scale for node in formula.nodes if node.value is not None)
        differs = abs(result - root.value) > 100 * self.tolerance * size
        if differs and self.repeats == 1 and root.key not in self.noisy:
            raise Unmergeable("its parts do not give the result of the whole batch")

    def follows_the_likeliest_rules(self) -> bool:
        """Whether each leaf behaves as the call that made it suggests."""
        leaves = [node for node in in_order([self.whole.root]) if not node.operands]
        return all(self.agrees(node.key, next(_candidates(node, self))) for node in leaves)

    def note_noise(self, again: Trace) -> None:
        """Compare the whole batch's trace with that of a second run."""
        for key, node in self.whole.nodes.items():
            other = again.nodes.get(key)
            if other is not None and node.value is not None and not self._close(other.value, node.value, node):
                self.noisy.add(key)

    def in_item_loop(self, node: Node) -> bool:
        """Whether `node` was made in a loop that is longer for the whole batch than for a part."""
        whole, *parts = (trace.places.get(node.place.code, []) for trace in (self.whole, *self.parts))
        if length := max(place.loop_length for place in whole):
            return not any(length in part.loop_lengths for part in self.parts)
        return len(whole) > max(map(len, parts)) or (len(whole) > 1 and any(len(each) != len(whole) for each in parts))

    def is_skipped(self, node: Node) -> bool:
        """Whether some part did not compute `node`."""
        return any(node.key not in part.nodes for part in self.parts)

    def _close(self, found: float, expected: float, node: Node) -> bool:
        if math.isnan(found) or math.isnan(expected):
            return math.isnan(found) and math.isnan(expected)
        exact = node.dtype is not None and not node.dtype.is_floating_point
        tolerance = 1e-12 if exact or isinstance(node.value, int) else self.tolerance
        return math.isclose(found, expected, rel_tol=tolerance, abs_tol=tolerance * node.scale)


def derive(trial: Trial, others: Sequence[Trial], cuts: set[Key]) -> Formula:
    """The formula of `trial.whole`, with rules that `others` bear out too.

    `cuts` are nodes that merge only as a whole, whatever they were computed from. Any new ones are added.
    """
    template = trial.whole
    rules: dict[Key, Rule] = {}
    failed: dict[Key, Node] = {}  # by each node that does not merge, the leaf that is to blame
    for node in in_order([template.root, *template.guards], cuts):
        operands = [] if node.key in cuts else node.operands
        blamed = [failed[each.key] for each in operands if each.key in failed]
        below = [rules.get(each.key) for each in operands]
        if operands and not blamed:
            # A long sum of constants, such as a penalty on every layer's weights, need not be replayed.
            constant = all(rule == Constant() for rule in below) and node.requires_grad and node.value is not None
            if constant and all(each.agrees(node.key, Constant()) for each in (trial, *others)):
                rules[node.key] = Constant()
            continue
        # What a loop over the items made, or a branch that some parts skip, may merge once it has been put together.
        curable = [leaf for leaf in blamed if trial.in_item_loop(leaf) or trial.is_skipped(leaf)]
        # The parts' first items are not the whole batch's first, whatever their numbers say.
        is_leaf = node.key in cuts or not (operands or trial.in_item_loop(node))
        may_merge = is_leaf or (curable and node.place.is_last)
        rule = _first_that_holds(node, trial, others) if may_merge else None
        if rule is None:
            failed[node.key] = [*curable, *blamed, node][0]
        else:
            rules[node.key] = rule
            if blamed:
                cuts.add(node.key)
    if template.root.key in failed:
        raise Unmergeable(f"{_describe(failed[template.root.key])} does not follow from the parts of a batch")
    guards = [guard for guard in template.guards if guard.key not in failed and not trial.in_item_loop(guard)]
    guards = [guard for guard in guards if any(_varies(rules.get(each.key)) for each in in_order([guard], rules))]
    used = [node for node in in_order([template.root], rules) if node.key in rules]
    seen = sum(each.items for each in others if template.root.key in each.whole.nodes)
    settled = seen >= ENOUGH_ITEMS and all(_is_telling(node, rules[node.key]) for node in used)
    formula = Formula(template, rules, guards, settled)
    trial.require_result(formula)
    if trial.ranks_summed > 1 and formula.summed:
        _refuse_hidden_world_size(formula, trial.ranks_summed)
    return formula


def assume(trace: Trace, trials: Sequence[Trial]) -> Formula:
    """The formula of a branch that no trial took, as one chosen by chance or by a counter, from its calls alone."""
    rules: dict[Key, Rule] = {}
    for node in in_order([trace.root]):
        if node.operands:
            continue
        if known := [trial for trial in trials if node.key in trial.whole.nodes]:
            rule = _first_that_holds(known[0].whole.nodes[node.key], known[0], known)
        elif node.reduction == "mean":
            rule = Average(Weight(node.key, counted=True))
        elif node.reduction == "sum":
            rule = Total()
        else:
            rule = None if _may_be_a_count(node, trace) or node.requires_grad else Constant()
        if rule is None:
            raise Unmergeable(f"{_describe(node)} could not be checked on parts of the batch")
        rules[node.key] = rule
    return Formula(trace, rules, [], settled=True)


def _refuse_hidden_world_size(formula: Formula, ranks: int) -> None:
    """Code for DDP scales such a loss by the number of ranks, which a plain number may or may not stand for."""
    numbers = [node.value for node, _ in formula.leaves if node.dtype is None and node.name in ("mul", "div")]
    known = any(isinstance(rule, Constant) and rule.factor != 1 for _, rule in formula.leaves)
    if not known and (ranks in numbers or 1 / ranks in numbers):
        raise Unmergeable(
            f"it is not clear whether the {ranks} in it is the number of ranks (then write learn.world.size), "
            "or a constant (then return Sum(value))"
        )


def _first_that_holds(node: Node, trial: Trial, others: Sequence[Trial]) -> Rule | None:
    if node.value is None or (trial.repeats > 1 and _may_be_a_count(node, trial.whole)):
        return None  # parts as long as the whole batch cannot tell its length from a constant
    # A trial in which nothing was counted cannot suggest a rule that another may.
    having = [each for each in (trial, *others) if node.key in each.whole.nodes]
    for source in having:
        for rule in _candidates(source.whole.nodes[node.key], source):
            if all(each.agrees(node.key, rule) for each in having):
                return rule
    return None


def _candidates(node: Node, trial: Trial) -> Iterator[Rule]:
    if node.value is None:
        return
    if trial.repeats > 1 and node.reduction:  # every part has as many values, which then says nothing
        yield from [Constant()] if trial.agrees(node.key, Constant()) and node.value else []
        yield Total() if node.reduction == "sum" else Average(Weight(node.key, counted=True))
    yield from candidates(node, trial.whole, trial.parts)
    own = next((part.nodes[node.key].value for part in trial.parts if node.key in part.nodes), None)
    if trial.ranks_summed and own and node.value:
        yield Constant(factor=node.value / own)


def _merged(rule: Rule, own: Sequence[tuple[Node, Trace]]) -> float:
    amounts = [rule.amounts(node.value, part) for node, part in own]
    return float(rule.finish(sum(each[0] for each in amounts), sum(each[1] for each in amounts)))


def _may_be_a_count(node: Node, trace: Trace) -> bool:
    scaling = node.dtype is None and node.name in ("mul", "div")
    return scaling and node.value > 1 and node.value % trace.items == 0


def _varies(rule: Rule | None) -> bool:
    return rule is not None and not isinstance(rule, Constant)


def _is_telling(node: Node, rule: Rule) -> bool:
    """A reduction that gave zero or NaN fits any rule, and one that is not what its call says may fit by chance."""
    if node.reduction is None:
        return node.dtype is None or isinstance(rule, Constant)
    as_it_says = rule in (Constant(), Total(), Average(Weight(node.key, counted=True)))
    return as_it_says and bool(node.value) and math.isfinite(node.value)


def _describe(node: Node) -> str:
    if node.name == "result":
        return "its result"
    what = f"the number {node.value:g}" if node.dtype is None else f"the `{node.name}`"
    return f"{what} at {node.line}" if node.line else f"{what} in it"
