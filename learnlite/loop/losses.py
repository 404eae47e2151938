"""The losses of a run: each with its merger, and with what that needs to know of the batch and the model."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..base.randomness import derive_seed, private_random_state, seed_all
from ..data.batches import count_items, map_leaves, spread, to_device
from ..data.fetch import load_items
from ..data.rows import axes_between
from ..data.shard import Shard
from ..scores.losses import form_of
from ..scores.merging.merger import Merger
from ..scores.merging.rehearsal import Rehearsal
from ..scores.merging.results import split_outputs
from ..scores.merging.torch_losses import is_torch_loss
from ..scores.merging.trace import Trace
from ..scores.merging.tracer import Tracer
from ..scores.merging.trials import Batch, Subject, first_part
from .carried import reset_carried_state
from .per_rank import require_separate_items
from .steps import ComputeLoss, first_loss

if TYPE_CHECKING:
    from .run import Run

T = TypeVar("T")


_Key = tuple[int, int, bool, bool]


@dataclass
class _Survey:
    """What a `loss_func` takes from the model."""

    needs_model: bool = False  # it uses more of the model's work than the output's rows
    axes: list[int | None] | None = None  # along which each of its arguments has its rows
    forms_seen: int | None = None  # by the loss's merger, after the first call

    def is_outdated(self, merger: Merger | None) -> bool:
        """Whether the loss has taken a new branch since, as when a term comes in after a warm-up."""
        if merger is None or self.needs_model:
            return False
        if self.forms_seen is None:
            self.forms_seen = merger.forms_seen
        return merger.forms_seen != self.forms_seen


class Losses:
    """A loss may compute other things in training than in validation, so it has a merger for each."""

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.shard: Shard | None = None  # of the current pass
        self.in_training: Callable[..., Any] | None = None  # what a callback has put in place of the `loss_func`
        self.metric_mergers: dict[int, list[Merger]] = {}
        self._output_axes: list[list[int | None] | None] = []  # empty until they have been looked for
        self._given = Batch(None, 0)  # the latest whole batch
        self._needs_gradients = False  # outside training
        self._model_checked = run.world.size == 1
        self._mergers: dict[_Key, Merger] = {}
        self._surveys: dict[_Key, _Survey] = {}
        self._axes: list[int | None] | None = None  # of the current `loss_func`'s arguments

    @property
    def loss_func(self) -> Any:
        """The learner's, unless a callback has another for this training batch."""
        if self.run.state.train and self.in_training:
            return self.in_training
        return self.run.learn.loss_func

    def merger(self, fn: Callable[..., Any], of_batch: bool) -> Merger:
        """The merger of a `compute_loss`, which is `of_batch`, or of a `loss_func`."""
        key = self._key(fn)
        merger = self._mergers.get(key)
        if merger is None:
            subject = self._subject(fn)
            if of_batch:
                subject.invoke, subject.returns_more = self.run.strategy.call, True
                subject.with_logits = bool(self.run.learn.metrics)
                subject.model = self.run.strategy.current_model()
            merger = self._mergers[key] = Merger(subject, self.run.world)
            if twin := self._mergers.get((*key[:2], True, True)):
                merger.settlement.in_training = twin.settlement
        merger.subject.fn = fn
        return merger

    def whole_batch(self) -> Batch:
        """The batch in the state, for a `compute_loss`."""
        run, state = self.run, self.run.state
        content = run.batch_form((state.last_input, state.last_target)) if run.batch_form else state.last_input
        keys = None if self.shard is None or state.stand_in else self.shard.item_keys()
        collate = partial(self._collate, {})
        self._given = Batch(content, state.n_items or count_items(content), not state.stand_in, keys, collate)
        return self._given

    def outputs(self) -> Batch:
        """The output and target in the state, for the `loss_func`."""
        state = self.run.state
        content = (state.last_output, *spread(state.last_target))
        return Batch(content, state.n_items or count_items(content[:2]), not state.stand_in, axes=self._axes)

    def with_model(self) -> ComputeLoss | None:
        """The model and the `loss_func` as one loss, if that uses more of the model's work than its output's rows."""
        loss_func = self.loss_func
        if not self._model_checked:
            self._model_checked = True
            require_separate_items(self.run, loss_func)
        if is_torch_loss(loss_func):
            self._axes = None
            return None
        key = self._key(loss_func)
        merger, survey = self._mergers.get(key), self._surveys.get(key)
        if survey is None or survey.is_outdated(merger):
            survey = self._surveys[key] = self._survey(loss_func)
            survey.needs_model = self.run.world.any(survey.needs_model)
        self._axes = survey.axes
        return self._model_then_loss if survey.needs_model else None

    def output_axes(self) -> list[int | None] | None:
        """For metrics: the axes of the outputs' rows, as a part of the batch shows, if their shapes leave it open."""
        run, outputs = self.run, self.outputs()
        if not self._output_axes and (rows := outputs.rows()) and rows.is_ambiguous:
            compute_loss = first_loss(run.learn)
            batch = self._given if compute_loss else self.whole_batch()  # a `compute_loss` has replaced the target

            def of_part() -> tuple[Any, ...]:
                part = first_part(batch)
                if compute_loss:
                    _, (output, target) = split_outputs(run.strategy.call(compute_loss, part), part)
                    return output, *spread(target)
                return run.learn.model(*spread(part[0])), *spread(part[1])

            self._output_axes = [None]
            with Rehearsal(run.world, [vars(run.learn), compute_loss]) as rehearsal, suppress(Exception):
                part = rehearsal.run(of_part, whole=True)
                self._output_axes = [axes_between(outputs.content, part, outputs.items, by_shape_alone=True)]
        return self._output_axes[0] if self._output_axes else None

    def allowing_gradients(self, forward: Callable[[], T]) -> T:
        """`forward()` in a pass without gradients, but with them for a model or loss that differentiates something."""
        state = self.run.state
        given = state.last_input, state.last_target
        if not self._needs_gradients:
            try:
                return forward()
            except RuntimeError as error:
                if not re.search("require.? grad|requires_grad|used in the graph", str(error)):
                    raise
            self._needs_gradients = True
            state.last_input, state.last_target = given
        kept = [(p, p.grad) for p in self.run.strategy.model.parameters()]
        for p, _ in kept:
            p.grad = None
        try:
            with torch.enable_grad():
                result = forward()
        finally:
            for p, grad in kept:
                p.grad = grad
        state.last_output = map_leaves(lambda x: x.detach() if isinstance(x, Tensor) else x, state.last_output)
        return result

    def _subject(self, fn: Callable[..., Any]) -> Subject:
        return Subject("The loss", fn, _require_one_value, roots=[vars(self.run.learn)], training=self.run.state.train)

    def _key(self, fn: Callable[..., Any]) -> _Key:
        """A loss goes by its code, as a step or a callback may make it anew for each batch."""
        while isinstance(fn, partial):
            fn = fn.func
        state = self.run.state
        code = fn if isinstance(fn, BuiltinFunctionType) else getattr(fn, "__code__", type(fn))
        return id(code), state.turn, state.train, torch.is_grad_enabled()

    def _model_then_loss(self, model: nn.Module, batch: Any) -> Any:
        output, target = model(*spread(batch[0])), batch[1]
        if not self.run.world.alone:
            state = self.run.state
            state.last_output = output
            self.run.events.fire("on_loss_begin")
            output, target = state.last_output, state.last_target
        return self.loss_func(output, *spread(target))

    def _survey(self, loss_func: Callable[..., Any]) -> _Survey:
        """The model runs on the batch, then on a part. The loss of the first output must not notice the second run."""
        run, batch = self.run, self.whole_batch()
        model = run.learn.model
        if not run.strategy.runs_whole_batches or any(map(nn.parameter.is_lazy, model.parameters())):
            return _Survey()

        subject = self._subject(loss_func)
        if run.world.size == 1 and subject.reads_an_iterator:
            return _Survey()

        def arguments(content: Any) -> tuple[Any, ...]:
            reset_carried_state(model)
            return model(*spread(content[0])), *spread(content[1])

        def loss_of(args: Sequence[Any]) -> Tensor:
            """Every number in it, as a term may have a weight of zero now."""
            seed_all(0)
            tracer = Tracer(with_sites=False)
            result = tracer.run(subject.call, *args).loss
            trace = Trace(tracer.calls, getattr(result, "value", result), batch.items, with_sites=False).on_host()
            return torch.tensor([node.value or 0.0 for node in trace.nodes.values()], device="cpu").double()

        def whole_run() -> tuple[Sequence[Any], Tensor]:
            args = arguments(batch.copy())
            return Batch(args, batch.items).copy(), loss_of(args)

        def part_run() -> tuple[Sequence[Any], bool]:
            args = arguments(first_part(batch))
            try:
                return args, torch.allclose(
                    loss_of(Batch(whole, batch.items).copy()), loss, rtol=rehearsal.tolerance, atol=0, equal_nan=True
                )
            except Exception:
                return args, False

        with subject.rehearsal(run.world) as rehearsal:
            try:
                whole, loss = rehearsal.run(whole_run, whole=True)
                part, independent = rehearsal.run(part_run, whole=False)
            except Exception:  # a callback may be needed between model and loss; any other error will come again
                return _Survey()
        try:
            axes = axes_between(whole, part, batch.items)
        except ValueError:  # the model has reduced the batch to a number of its own, such as an auxiliary loss
            return _Survey(needs_model=True)
        return _Survey(not independent, axes)

    def _collate(self, loaded: dict[Any, Any], keys: Sequence[Any]) -> Any:
        """A batch of these items as the loop would make it. Each is loaded once, so that its augmentation stays."""
        assert self.shard is not None
        loader: Any = self.shard.source
        keys = [key.item() if isinstance(key, np.generic) else key for key in keys]
        for key in keys:
            if key not in loaded:
                with private_random_state(derive_seed(key)):
                    (loaded[key],) = load_items(loader, [key])
        batch = to_device(loader.collate_fn([copy.deepcopy(loaded[key]) for key in keys]), self.run.world.device)
        for transform in self.run.learn.data.transforms(self.run.state.train):
            batch = transform(batch)
        return batch


def _require_one_value(value: Any) -> None:
    if value is None:
        raise ValueError(
            "The loss is None. Does the function return it, and has the model been given its labels? Only a "
            "validation can do without a loss: there, return (None, output, target) from compute_loss."
        )
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(
            f"The loss must be a tensor with one value, but got {form_of(value)}. Reduce it, e.g. with .mean()."
        )
