"""Turn each rank's result of a loss or metric into a `Mean` or `Sum` that merges to one process's result.

There are three ways, from the cheapest. One of torch's losses is weighted by its count. A function of small outputs
is called on all ranks' rows (`gathering.py`). Any other is traced (`tracer.py`, `trace.py`), and its arithmetic is
done again on merged numbers (`settlement.py`, `formula.py`), by rules (`rules.py`) that were checked on a batch and
its parts (`knowledge.py`, `trials.py`, `rehearsal.py`, `evidence.py`).
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch

from ...base.swapping import swapped
from ...base.world import World
from ...data.batches import count_items
from ..losses import EMPTY_WEIGHT, Mean, Sum, with_count
from .evaluation import Evaluation, share_of
from .evidence import Unmergeable
from .gathering import gather_whole
from .knowledge import MAX_RANKS, Part
from .settlement import Settlement
from .survey import survey
from .torch_losses import declare, is_torch_loss
from .trace import Form
from .tracer import Tracer
from .trials import Batch, Subject

GATHERED_BYTES = 2**18
"""Outputs and targets up to this size, over all ranks, are gathered whether or not the loss needs it."""
MAX_CHECKS_ALONE = 16
"""In one process, further branches of a loss count by their items, so that they cost no more time."""
REMEDY = (
    "To compute it on the whole batch, pass what it needs through gather_batch(x). "
    "To accept an average of the ranks' own results, return Mean(value)."
)


class Merger:
    """At each step, all ranks `call` the loss. Each may then `guess` its part; if any cannot, all `settle` it."""

    def __init__(self, subject: Subject, world: World) -> None:
        self.subject, self.world = subject, world
        self.settlement = Settlement(subject, world)
        self.is_torchs = is_torch_loss(subject.fn) and not subject.returns_more  # then every guess is right
        self.surveyed = self.is_torchs or world.size == 1
        self.collective: str | None = None  # of torch's, if the loss is written for DDP and calls one itself
        self.remembers = False  # its result depends on the items of earlier calls
        self.declares = False  # such a loss returned a `Mean` or `Sum` at its latest call
        self.max_gathered: float = 0  # bytes
        self.autocast: torch.dtype | None = None  # of the latest call
        self.checks_left = MAX_CHECKS_ALONE
        self.by_items: set[Form] = set()  # in one process, the forms that have no formula

    @cached_property
    def alone(self) -> "Merger":
        """The merger that one process would have."""
        return Merger(self.subject, World(self.world.device))

    @property
    def must_settle(self) -> bool:
        """Whether every rank knows already that `guess` will give None."""
        return self.world.size > 1 and self.settlement.needs_exchange

    @property
    def forms_seen(self) -> int:
        """A number that grows, alike on all ranks, whenever the loss takes a new branch."""
        return len(self.settlement.knowledge.known) + len(self.alone.settlement.knowledge.known)

    def call(self, batch: Batch) -> Evaluation:
        """The loss of this rank's batch, or of the whole batch if that is gathered."""
        if self.is_torchs:
            value = self.subject.fn(*batch.content)
            self.subject.check(value)
            return Evaluation(declare(self.subject.fn, batch.content, value), (), None, batch)
        self.settlement.calls += 1
        kind = self.world.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        needs_check = False if self.surveyed else self._survey(batch)
        if self.collective:
            return self._call_written_for_ddp(batch)
        if self.max_gathered and (gathered := self._call_on_whole(batch, batch.counts)):
            return gathered
        if needs_check:  # before the call, which may change the batch or the loss's own state
            try:
                self._check_first(batch)
            except Unmergeable as error:
                return self._gather_or_refuse(batch, batch.counts, str(error))
        intact = batch.with_own_dicts()  # for a check after the call
        evaluation = self._call_traced(batch)
        evaluation.batch = intact
        return evaluation

    def guess(self, evaluation: Evaluation, counts: bool) -> Mean | Sum | None:
        """This rank's part, without a word to the others. It is right if no rank gets None."""
        if evaluation.whole is not None and counts != evaluation.batch.counts:  # its rows must be taken out again
            return None
        if evaluation.declared is not None:
            return evaluation.declared
        assert evaluation.tracer is not None
        alone = self.world.size == 1
        if self.settlement.uses_world:
            return evaluation.by_items() if alone else None
        if call := evaluation.tracer.torch_loss(evaluation.value, only_call=not alone):
            return Sum(evaluation.value) if call.reduction == "sum" else Mean(evaluation.value, call.count)
        return self.in_one_process(evaluation) if alone else self.settlement.as_before(evaluation)

    def settle(self, evaluation: Evaluation, counts: bool) -> Mean | Sum:
        """This rank's part, worked out with the others. A batch that does not count is left out of the whole."""
        with self._as_when_called():
            reason = "the ranks' outputs do not fit together"
            if evaluation.whole is None:
                try:
                    return self.settlement.settle(evaluation, counts)
                except Unmergeable as error:
                    reason = str(error)
            gathered = self._gather_or_refuse(evaluation.batch, counts, reason, evaluation.whole is None)
            evaluation.entries = gathered.entries
            return gathered.by_items()

    def merged(self, evaluation: Evaluation) -> Mean | Sum:
        """`guess`, or else `settle`, where no other exchange is due that could tell whether all ranks had a guess."""
        counts = evaluation.batch.counts
        if self.must_settle:
            return self.settle(evaluation, counts)
        guess = self.guess(evaluation, counts)
        certain = self.is_torchs or evaluation.whole is not None
        anyone_unsure = not certain and self.world.union(guess is None, "the form of a score")
        return self.settle(evaluation, counts) if guess is None or anyone_unsure else guess

    def in_one_process(self, evaluation: Evaluation) -> Mean | Sum:
        """The result as it is. The formula only tells what it counts for among batches, so nothing is refused."""
        trace, knowledge = self.settlement.trace(evaluation), self.settlement.knowledge
        form = knowledge.form(trace)
        formulas = knowledge.known.get(frozenset([form]))
        is_new = form not in self.by_items and not (formulas and formulas[0].expects(trace))
        if is_new and self.checks_left:
            self.checks_left -= 1
            try:
                with self._as_when_called():
                    _, formulas = knowledge.formulas([Part(evaluation.batch, trace)], recheck=False)
            except Exception:  # no loss that the check cannot follow may stop a fit in one process
                self.by_items.add(form)
        if form in self.by_items or not formulas:
            return evaluation.by_items()
        if evaluation.entries:  # a term counts for what its loss does, so that a validation's terms add up to it
            for name in trace.terms({node.key for node in formulas[0].nodes}):
                evaluation.entries[name] = formulas[0].weighted(evaluation.entries[name], trace)
        return formulas[0].weighted(evaluation.value, trace)

    def _as_when_called(self) -> AbstractContextManager[object]:
        return torch.autocast(self.world.device.type, self.autocast) if self.autocast else nullcontext()

    def _survey(self, batch: Batch) -> bool:
        """Choose the way to call the loss, and say whether a trace of it would need a check."""
        ranks = self.world.gather(survey(self.subject, self.world, batch), "the check of the loss")
        self.collective = next((rank.collective for rank in ranks if rank.collective), None)
        self.max_gathered = GATHERED_BYTES if all(rank.may_gather for rank in ranks) else 0
        self.remembers = any(rank.remembers for rank in ranks)
        self.surveyed = True
        return all(rank.needs_check for rank in ranks)

    def _check_first(self, batch: Batch) -> None:
        if self.remembers:
            raise Unmergeable("it keeps something of earlier batches, of which each rank would have its own")
        self.settlement.knowledge.try_alone([batch] if batch.counts else [], self.world.rank < MAX_RANKS)

    def _gather_or_refuse(self, batch: Batch, counts: bool, reason: str, from_now_on: bool = True) -> Evaluation:
        """For a loss that cannot be merged from its numbers."""
        if from_now_on and not (self.subject.returns_more or self.settlement.uses_world):
            self.max_gathered = math.inf
        if self.max_gathered and (gathered := self._call_on_whole(batch, counts)):
            return gathered
        raise ValueError(f"{self.subject.name} would give another result than in one process: {reason}. {REMEDY}")

    def _call_traced(self, batch: Batch) -> Evaluation:
        subject = self.subject

        def traced(*args: Any) -> Evaluation:
            tracer = Tracer(subject.with_sites)
            result, rest, entries = tracer.run(subject.call, *args)
            is_chunk = subject.returns_more and args[-1] is not batch.content
            evaluation = Evaluation(result, rest, tracer, Batch(args[-1], count_items(args[-1])) if is_chunk else batch)
            evaluation.entries = dict(entries)
            subject.check(evaluation.value)
            return evaluation

        self.world.asked_by = None
        evaluation: Evaluation = subject.invoke(traced, batch.content)
        self.settlement.uses_world |= self.world.asked_by is not None
        if evaluation.chunks and self.settlement.uses_world:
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
        evaluation = Evaluation(share_of(with_count(result, whole.items), share), (), None, batch)
        for name, entry in called.entries.items():
            evaluation.entries[name] = share_of(with_count(entry, whole.items), share)
        evaluation.whole = called
        self.settlement.formula = None
        return evaluation

    def _call_written_for_ddp(self, batch: Batch) -> Evaluation:
        """Such a loss expects the ranks' results to be averaged, and the ranks to have equal batches."""
        size = batch.items if batch.counts else 0
        items, squares = map(int, self.world.sum_numbers([size, size**2], "the size of each rank's batch", 2))
        uneven = self.world.size * squares != items**2  # the sizes have a variance
        refusal = ValueError(
            f"{self.subject.name} talks to the other ranks itself ({self.collective}), which is wrong now that "
            "their batches differ in size. Use gather_batch(x) or learn.world.sum(x) in its place, pass "
            "drop_last=True to the loader, or return Mean(value) to accept the difference."
        )
        if uneven and not self.declares:  # the call itself may crash or hang
            raise refusal
        evaluation = self._call_traced(batch)
        self.declares = evaluation.declared is not None
        if self.declares:
            return evaluation
        if uneven:
            raise refusal
        # Among batches it counts for what it would in one process, and among ranks for an equal part of that.
        with swapped(self.world, "alone", True):
            own = self.alone.in_one_process(evaluation)
        weight = own.count if isinstance(own, Mean) else batch.items
        _, total = self.world.sum_numbers([0.0, weight], "the weight of the loss")
        evaluation.declared = Mean(evaluation.value, total / self.world.size + EMPTY_WEIGHT)
        return evaluation
