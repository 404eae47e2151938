"""Turn each rank's result of a loss or metric into a `Mean` or `Sum` that merges to one process's result.

There are three ways, from the cheapest. A result that is one sum or mean already is such a thing. A function of
small outputs is called on all ranks' rows (`gathering.py`). Any other is traced, and its arithmetic is done again on
merged numbers (`formula.py`), by rules that were checked on a batch and its parts (`evidence.py`).
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...base.swapping import swapped
from ...base.world import Number, World
from ...data.batches import count_items
from ..losses import EMPTY_WEIGHT, Mean, Sum, as_number
from .evidence import Unmergeable
from .formula import Formula
from .gathering import gather_whole
from .knowledge import Knowledge, Part, Situation
from .trace import Trace
from .tracer import Tracer, is_torch_loss
from .trials import Batch, Subject, survey

GATHERED_BYTES = 2**18
"""Outputs and targets up to this size, over all ranks, are gathered whether or not the loss needs it."""
RECHECKS = [16**n for n in range(1, 8)]
"""The steps at which a settled formula is checked again; any other is at each power of two."""
REMEDY = (
    "To compute it on the whole batch, pass what it needs through gather_batch(x). "
    "To accept an average of the ranks' own results, return Mean(value)."
)


class Evaluation:
    """One call of a loss or metric on this rank. `value` is its result, and `rest` what else it returned."""

    def __init__(self, result: Any, rest: tuple[Any, ...], tracer: Tracer | None, batch: Batch) -> None:
        self.declared: Mean | Sum | None = result if isinstance(result, Mean | Sum) else None
        self.value: Any = result if self.declared is None else result.value
        self.rest, self.tracer, self.batch = rest, tracer, batch
        self.whole: Evaluation | None = None  # the call on all ranks' rows, if they were gathered
        self.chunks: list[Evaluation] = []  # the calls on each GPU, if one process split the batch


class Merger:
    """Calls one loss or metric at each step. All ranks make the same calls, but for `guess`."""

    def __init__(self, subject: Subject, world: World) -> None:
        self.subject, self.world = subject, world
        self.knowledge = Knowledge(subject, world)
        self.is_plain = is_torch_loss(subject.fn)  # then no rank can ever doubt its guess
        self.surveyed = self.is_plain or world.size == 1
        self.collective: str | None = None  # of torch's, if the loss is written for DDP and calls one itself
        self.max_gathered: float = 0  # bytes
        self.situation: Situation = frozenset()  # of the latest step
        self.formula: Formula | None = None
        self.calls = 0
        self.autocast: torch.dtype | None = None  # of the latest call
        self.uses_world = False  # then its numbers are the whole batch's in part, and batches count by their items
        self.unmergeable: set[int] = set()  # in one process, the forms that count by items

    @cached_property
    def alone(self) -> "Merger":
        """The merger that one process would have."""
        return Merger(self.subject, World(self.world.device))

    @property
    def must_settle(self) -> bool:
        """Whether every rank knows already that `guess` will give None."""
        if self.world.size == 1 or self.formula is None:
            return False
        return self.uses_world or not self.formula.is_one_reduction

    def call(self, batch: Batch) -> Evaluation:
        """The loss of this rank's batch, or of the whole batch if that is gathered."""
        self.calls += 1
        kind = self.world.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if not self.surveyed:
            self._survey(batch)
        if self.collective:
            return self._call_written_for_ddp(batch)
        if self.max_gathered:
            if gathered := self._call_on_whole(batch, batch.counts):
                return gathered
            self.max_gathered = 0
        return self._call_traced(batch)

    def guess(self, evaluation: Evaluation, counts: bool) -> Mean | Sum | None:
        """This rank's part, if it needs no word from the others and none of them has a doubt."""
        if evaluation.whole is not None and counts != evaluation.batch.counts:
            return None
        if evaluation.declared is not None:
            return evaluation.declared
        assert evaluation.tracer is not None
        alone = self.world.size == 1
        if self.uses_world:
            return Mean(evaluation.value, evaluation.batch.items) if alone else None
        if plain := evaluation.tracer.torch_loss(evaluation.value, only_call=not alone):
            return Sum(evaluation.value) if plain.reduction == "sum" else Mean(evaluation.value, plain.count)
        trace = self._trace(evaluation)
        if alone:
            return self._weighted(evaluation.value, trace, self._own_formula(Part(evaluation.batch, trace)))
        if self.formula and not self.must_settle and self._is_as_before([trace]):
            return self._weighted(evaluation.value, trace, self.formula)
        return None

    def settle(self, evaluation: Evaluation, counts: bool) -> Mean | Sum:
        """This rank's part, worked out with the others. A batch that `counts` not is left out of the whole."""
        with self._as_when_called():
            return self._settle(evaluation, counts)

    def _as_when_called(self) -> AbstractContextManager[object]:
        return torch.autocast(self.world.device.type, self.autocast) if self.autocast else nullcontext()

    def _settle(self, evaluation: Evaluation, counts: bool) -> Mean | Sum:
        if evaluation.whole is None:
            try:
                return self._settle_by_formula(evaluation, counts)
            except Unmergeable as error:
                reason = str(error)
        else:
            reason = "a batch was skipped"
        self.formula = None
        self.max_gathered = 0 if self.subject.returns_more or self.uses_world else math.inf
        gathered = self._call_on_whole(evaluation.batch, counts) if self.max_gathered else None
        if gathered is None or gathered.declared is None:
            raise ValueError(f"{self.subject.name} would give another result than in one process: {reason}. {REMEDY}")
        return gathered.declared

    def merged(self, evaluation: Evaluation) -> Mean | Sum:
        """This rank's part, where no other exchange is due that could carry a doubt."""
        counts = evaluation.batch.counts
        if self.must_settle:
            return self.settle(evaluation, counts)
        guess = self.guess(evaluation, counts)
        if self.is_plain or evaluation.whole or not self.world.union(guess is None, "the form of a score"):
            assert guess is not None
            return guess
        return self.settle(evaluation, counts)

    def _survey(self, batch: Batch) -> None:
        ranks = self.world.gather(survey(self.subject, self.world, batch), "the check of the loss")
        self.collective = next((name for name, _ in ranks if name), None)
        self.max_gathered = GATHERED_BYTES if all(may_gather for _, may_gather in ranks) else 0
        self.surveyed = True

    def _call_traced(self, batch: Batch) -> Evaluation:
        def traced(*args: Any) -> Evaluation:
            tracer = Tracer(self.subject.with_sites and not self.is_plain)
            result, rest = self.subject.split(tracer.run(self.subject.fn, *args))
            is_chunk = self.subject.returns_more and args[-1] is not batch.content
            evaluation = Evaluation(result, rest, tracer, Batch(args[-1], count_items(args[-1])) if is_chunk else batch)
            self.subject.check(evaluation.value)
            return evaluation

        self.world.asked_by = None
        evaluation: Evaluation = self.subject.invoke(traced, batch.content)
        self.uses_world |= self.world.asked_by is not None
        if evaluation.chunks and self.uses_world:
            raise ValueError("gather_batch and world.sum cannot join the GPUs of to_parallel. Use to_distributed.")
        if evaluation.chunks and evaluation.declared is None:
            evaluation.declared = self.settle(evaluation, counts=True)
            evaluation.value = evaluation.declared.value
        return evaluation

    def _call_on_whole(self, batch: Batch, counts: bool) -> Evaluation | None:
        gathered = gather_whole(batch, counts, self.world, self.max_gathered)
        if gathered is None:
            return None
        whole, share = gathered
        with swapped(self.world, "alone", True):
            called = self.alone.call(whole)
            result = self.alone.merged(called)
            if isinstance(result, Mean) and result.count is None:
                result = Mean(result.value, whole.items)
        evaluation = Evaluation(_share_of(result, share), (), None, batch)
        evaluation.whole = called
        return evaluation

    def _call_written_for_ddp(self, batch: Batch) -> Evaluation:
        """Such a loss expects the ranks' results to be averaged, and the ranks to have equal batches."""
        even = len(set(self.world.gather(batch.items * batch.counts, "the size of each rank's batch"))) == 1
        # A gather of unequal sizes would crash or hang, so that cannot wait for the result.
        evaluation = self._call_traced(batch) if even or "gather" not in (self.collective or "") else None
        if evaluation is None or (evaluation.declared is None and not even):
            raise ValueError(
                f"{self.subject.name} talks to the other ranks itself ({self.collective}), which is wrong now that "
                "their batches differ in size. Use gather_batch(x) or learn.world.sum(x) in its place, pass "
                "drop_last=True to the loader, or return Mean(value) to accept the difference."
            )
        if evaluation.declared is None:
            trace = self._trace(evaluation)
            with swapped(self.world, "alone", True):
                formula = self.alone._own_formula(Part(batch, trace))
            # Among batches it counts for what it would in one process, and among ranks for an equal part of that.
            weight = formula.weight.of(trace) if formula else batch.items
            _, total = self.world.sum_numbers([0.0, weight], "the weight of the loss")
            evaluation.declared = Mean(evaluation.value, total / self.world.size + EMPTY_WEIGHT)
        return evaluation

    def _trace(self, evaluation: Evaluation) -> Trace:
        tracer = evaluation.tracer
        assert tracer is not None
        self.subject.with_sites &= not tracer.compiled
        return Trace(tracer.calls, evaluation.value, evaluation.batch.items, self.subject.with_sites)

    def _own_formula(self, part: Part) -> Formula | None:
        """One process needs a formula only to know what the result counts for among other batches."""
        form = self.knowledge.form(part.trace)
        known = self.knowledge.known.get(frozenset([form]))
        if known and known[0].expects(part.trace):
            return known[0]
        if form not in self.unmergeable:
            try:
                with self._as_when_called():
                    return self.knowledge.formulas([part], recheck=False)[1][0]
            except Unmergeable:
                self.unmergeable.add(form)
        return None

    def _weighted(self, value: Any, trace: Trace, formula: Formula | None) -> Mean | Sum:
        if formula is None:
            return Mean(value, trace.items)
        if formula.summed:
            return Sum(value)
        weight = formula.weight.of(trace)
        return Mean(value, weight if formula.is_one_reduction else weight + EMPTY_WEIGHT)

    def _is_as_before(self, traces: Sequence[Trace]) -> bool:
        """Whether the latest step's formula serves again."""
        if self.formula is None or self._is_recheck_due():
            return False
        same = len(self.situation) == 1 and all(self.knowledge.form(trace) in self.situation for trace in traces)
        return same and all(map(self.formula.expects, traces))

    def _is_recheck_due(self) -> bool:
        """A batch of one class can hide that a loss compares items. So the check recurs, ever more rarely."""
        if self.formula is None or self.calls.bit_count() != 1:
            return False
        return not self.formula.settled or self.calls in RECHECKS

    def _settle_by_formula(self, evaluation: Evaluation, counts: bool) -> Mean | Sum:
        calls = evaluation.chunks or [evaluation]
        own = [Part(each.batch, self._trace(each)) for each in calls if each.tracer is not None]
        parts = own if counts else []
        traces = [part.trace for part in parts]
        if self.formula and self.must_settle:
            doubt = evaluation.declared is not None or not self._is_as_before(traces)
            if result := self._evaluate(self.formula, evaluation, traces, doubt):
                return result
        flags = [counts, evaluation.declared is not None]
        anyone_counts, anyone_declared = self.world.any_of(flags, "the loss")
        by_items = evaluation.declared or Mean(evaluation.value, evaluation.batch.items)
        if anyone_declared:
            self.formula = None
            return by_items
        if not anyone_counts:  # the step is skipped, but still has a loss
            parts = own if evaluation.batch.counts else []
            traces = [part.trace for part in parts]
        self.situation, formulas = self.knowledge.formulas(parts, self._is_recheck_due())
        self.formula = None
        if not formulas:
            return by_items
        for again in False, True:
            for formula in self.knowledge.other_branch(self.situation, parts) if again else formulas:
                if result := self._evaluate(formula, evaluation, traces, doubt=False):
                    self.formula = formula
                    return result
        raise Unmergeable("it branches on a number of the whole batch")

    def _evaluate(
        self, formula: Formula, evaluation: Evaluation, traces: Sequence[Trace], doubt: bool
    ) -> Mean | Sum | None:
        """The whole batch's result; None if a rank has a `doubt`, or the whole batch takes another branch."""
        device, traces = self.world.device, [] if doubt else traces
        items = sum(trace.items for trace in traces)
        own = formula.amounts_over(traces, device)
        weight = sum(_on(formula.weight.of(trace), device) for trace in traces)
        same_form = [trace for trace in traces if self.knowledge.form(trace) == self.knowledge.form(formula.template)]
        amounts = [float(doubt), items, weight, *formula.harmless_branches(same_form), *own]
        doubts, all_items, all_weight, *totals = self.world.sum_numbers(list(map(as_number, amounts)), "the loss", 2)
        if doubts or not all_items:
            return None
        harmless, totals = totals[: len(formula.guards)], totals[len(formula.guards) :]
        share = items / all_items
        # Each total keeps its value, and gains this rank's gradient, divided by the share that it will be weighted by.
        for index, amount in enumerate(own):
            if isinstance(amount, Tensor) and amount.requires_grad:
                totals[index] = totals[index] + (amount - amount.detach()) / share
        values = formula.evaluate(totals, traces[0] if traces else None, device)
        if any(bool(values[guard.key]) != guard.value and not fine for guard, fine in zip(formula.guards, harmless)):
            return None
        value = values[formula.template.root.key]
        if not traces and isinstance(evaluation.value, Tensor):
            value = evaluation.value  # it counts for nothing, but its backward pass may hold collectives
        if self.uses_world:
            return Mean(value, items)
        return _share_of(Sum(value) if formula.summed else Mean(value, all_weight + EMPTY_WEIGHT), share)


def _share_of(result: Mean | Sum, share: Number) -> Mean | Sum:
    """The part of a whole batch's result that one rank answers for."""
    if isinstance(result, Mean):
        return Mean(result.value, result.count * share)
    is_whole_number = isinstance(result.value, Tensor) and not result.value.is_floating_point()
    return Sum((as_number(result.value) if is_whole_number else result.value) * share)


def _on(number: Number, device: torch.device) -> Number:
    return number.to(device) if isinstance(number, Tensor) else number
