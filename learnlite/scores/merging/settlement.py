"""Merge a traced loss by its formula: find the one that fits this step, exchange its numbers, and evaluate it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.world import Number, World
from ..losses import EMPTY_WEIGHT, Mean, Sum, as_number
from .evaluation import Evaluation, share_of
from .evidence import Unmergeable
from .formula import Formula, replay
from .knowledge import Knowledge, Part, Situation
from .trace import Trace
from .trials import Subject

RECHECKS = [16**n for n in range(1, 8)]
"""The calls at which a settled formula is checked again; any other is at each power of two."""


class Settlement:
    """All ranks hold the same `formula`: that of the latest step, which the next one probably shares."""

    def __init__(self, subject: Subject, world: World) -> None:
        self.subject, self.world = subject, world
        self.knowledge = Knowledge(subject, world)
        self.situation: Situation = frozenset()
        self.formula: Formula | None = None
        self.calls = 0
        self.in_training: Settlement | None = None  # of the same loss, if this one is for validation
        self.functions: set[str] | None = None  # that the loss has called on this rank
        self.has_entries = False  # of a dict, which need the merged numbers
        self.entry_names: list[str] = []  # that any rank has had, alike on all
        self.uses_world = False  # then some of its numbers are the whole batch's, and batches count by their items

    @property
    def needs_exchange(self) -> bool:
        """Whether the latest formula takes more than weighting each rank's own result."""
        if self.formula is None:
            return False
        return self.uses_world or self.has_entries or len(self.situation) > 1 or not self.formula.is_one_reduction

    def trace(self, evaluation: Evaluation) -> Trace:
        tracer = evaluation.tracer
        assert tracer is not None
        self.subject.with_sites &= not tracer.compiled
        return Trace(
            tracer.calls, evaluation.value, evaluation.batch.items, self.subject.with_sites, evaluation.entries
        )

    def as_before(self, evaluation: Evaluation) -> Mean | Sum | None:
        """This rank's own result, weighted, if that sufficed at the latest step and nothing has changed here."""
        if self.formula is None or self.needs_exchange or evaluation.entries or self._new_functions(evaluation):
            return None
        trace = self.trace(evaluation)
        return self.formula.weighted(evaluation.value, trace) if self._formula_serves([trace]) else None

    def settle(self, evaluation: Evaluation, counts: bool) -> Mean | Sum:
        """This rank's part of the whole batch's result. All ranks call this together. Raises `Unmergeable`."""
        calls = evaluation.chunks or [evaluation]
        own = self._parts(calls)
        parts = own if counts else []
        is_new = any(map(self._new_functions, calls))
        self.functions = set().union(self.functions or (), *(call.tracer.functions for call in calls if call.tracer))
        if self.formula and self.needs_exchange:
            doubt = is_new or len(own) < len(calls) or not self._formula_serves([part.trace for part in parts])
            if result := self._evaluate(self.formula, evaluation, parts, doubt):
                return result
        recheck, self.formula = is_new or self._is_recheck_due(), None
        flags = [counts, evaluation.declared is not None, not self.subject.with_sites, bool(evaluation.entries)]
        anyone_counts, anyone_declared, anyone_compiled, self.has_entries = self.world.any_of(flags, "the loss")
        if self.has_entries:
            names = self.world.gather(list(evaluation.entries), "the entries of the loss")
            self.entry_names = sorted(set(self.entry_names).union(*names))
        if anyone_declared:
            return self._as_others_declared(evaluation)
        if anyone_compiled and self.subject.with_sites:  # ranks can reach the recompile limit at different shapes
            self.subject.with_sites = False
            own = self._parts(calls)
            parts = own if counts else []
        if not anyone_counts and evaluation.batch.counts:  # the step is skipped, but still has a loss
            parts = own
        self.situation, formulas = self.knowledge.formulas(parts, recheck)
        if not formulas:
            return evaluation.by_items()
        result = self._first_that_fits(formulas, evaluation, parts)
        if result is None:
            result = self._first_that_fits(self.knowledge.other_branch(self.situation, parts), evaluation, parts)
        if result is None:
            raise Unmergeable("it branches on a number of the whole batch")
        return result

    def _parts(self, calls: Sequence[Evaluation]) -> list[Part]:
        return [Part(call.batch, self.trace(call)) for call in calls if call.declared is None]

    def _as_others_declared(self, evaluation: Evaluation) -> Mean | Sum:
        """Some ranks said how their result merges. One that has nothing to count may have returned a plain zero."""
        own = evaluation.declared
        flags = [isinstance(own, Sum), isinstance(own, Mean) and own.count is not None]
        summed, counted = self.world.any_of(flags, "the loss")
        if own is not None:
            return own
        if summed:
            return Sum(evaluation.value)
        return Mean(evaluation.value, 0.0) if counted and evaluation.value == 0 else evaluation.by_items()

    def _first_that_fits(self, formulas: list[Formula], evaluation: Evaluation, parts: list[Part]) -> Mean | Sum | None:
        for formula in formulas:
            self.formula = formula
            if not self.needs_exchange and not evaluation.chunks:
                # Just as at later steps, so that a resumed fit rounds alike.
                return formula.weighted(evaluation.value, self.trace(evaluation))
            if result := self._evaluate(formula, evaluation, parts, doubt=False):
                return result
        self.formula = None
        return None

    def _new_functions(self, evaluation: Evaluation) -> bool:
        """A function that the loss has not called before, such as `topk`, may compare items within the same form."""
        tracer = evaluation.tracer
        return self.functions is not None and tracer is not None and not tracer.functions <= self.functions

    def _formula_serves(self, traces: Sequence[Trace]) -> bool:
        if self.formula is None or self._is_recheck_due() or len(self.situation) > 1:
            return False
        return all(self.knowledge.form(trace) in self.situation and self.formula.expects(trace) for trace in traces)

    def _is_recheck_due(self) -> bool:
        """A batch of one class can hide that a loss compares items. So the check recurs, ever more rarely."""
        if self.formula is None or self.calls.bit_count() != 1 or self.calls == 1:
            return False
        twin = self.in_training
        settled_there = twin and twin.formula and twin.formula.settled and twin.situation == self.situation
        return not (self.formula.settled or settled_there) or self.calls in RECHECKS

    def _evaluate(self, formula: Formula, evaluation: Evaluation, parts: list[Part], doubt: bool) -> Mean | Sum | None:
        """None if a rank has a `doubt` that the formula serves, or if the whole batch takes another branch."""
        device = self.world.device
        traces = [] if doubt else [part.trace for part in parts]
        items = sum(trace.items for trace in traces)
        weight = sum(_on(formula.weight.of(trace), device) for trace in traces)
        own = formula.amounts_over(traces, device)
        having = [items * (name in evaluation.entries) for name in self.entry_names]
        amounts = [float(doubt), items, weight, *having, *self._harmless_branches(formula, traces), *own]
        doubts, all_items, all_weight, *sums = self.world.sum_numbers(list(map(as_number, amounts)), "the loss", 2)
        if doubts or not all_items:
            return None
        items_having, sums = dict(zip(self.entry_names, sums)), sums[len(having) :]
        harmless, totals = sums[: len(formula.guards)], sums[len(formula.guards) :]
        share = items / all_items
        # Each total keeps its value, and gains this rank's gradient, divided by the share that it will be weighted by.
        for index, amount in enumerate(own):
            if isinstance(amount, Tensor) and amount.requires_grad:
                totals[index] = totals[index] + (amount - amount.detach()) / share
        values = formula.evaluate(totals, traces[0] if traces else None, device)
        for guard, is_harmless in zip(formula.guards, harmless):
            if bool(values[guard.key]) != guard.value and not is_harmless:
                return None

        def own_part(value: Any, part: Number = share) -> Mean | Sum:
            if self.uses_world:
                return Mean(value, items)
            return share_of(Sum(value) if formula.summed else Mean(value, all_weight + EMPTY_WEIGHT), part)

        if not traces:  # a batch that counts for nothing keeps its own graph, as its backward pass may hold collectives
            evaluation.entries = {}
            return own_part(evaluation.value)
        for name, nodes in traces[0].terms(values).items():
            # The ranks that have a term stand for those whose items gave no occasion for it.
            own_share = items / items_having.get(name, all_items)
            evaluation.entries[name] = own_part(replay(nodes, values, device), own_share)
        return own_part(values[formula.template.root.key])

    def _harmless_branches(self, formula: Formula, traces: Sequence[Trace]) -> list[Number]:
        """For each guard, how many traces took its other side and still came to the template's form."""
        if not formula.guards:
            return []
        form = self.knowledge.form(formula.template)
        alike = [trace.nodes for trace in traces if self.knowledge.form(trace) == form]
        return [
            sum(guard.key in nodes and bool(nodes[guard.key].value) != guard.value for nodes in alike)
            for guard in formula.guards
        ]


def _on(number: Number, device: torch.device) -> Number:
    return number.to(device) if isinstance(number, Tensor) else number
