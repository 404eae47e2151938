"""What a validation pass collects on each rank, and how the ranks' parts are merged."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ..base.swapping import swapped
from ..base.world import Number, World
from ..data.batches import count_items, spread
from .losses import EMPTY_WEIGHT, Mean, Sum, as_number, form_of, is_one_number, ratio, weigh, weight_of
from .merging.evaluation import Evaluation
from .merging.merger import Merger
from .merging.trials import Batch, Subject
from .metrics import OfMean, WholeSet, counted, is_built_in, metric_name
from .predictions import Predictions, required_output
from .shift import refuse_shifted_targets


@dataclass
class Score:
    """A value over all ranks, this rank's own value, and the share that the latter has in the former."""

    value: Number = math.nan
    own: Number = math.nan
    share: Number = 0.0
    weight: Number = 1.0  # of a batch over all ranks: its items or counted targets, or 1 for a summed loss


class _Average:
    """A running weighted mean, and a running sum. A score that has both is zero in the batches of one kind."""

    def __init__(self) -> None:
        self.total: Number = 0.0
        self.weight: Number = 0.0
        self.sum: Number | None = None

    def add(self, result: Mean | Sum, items: int) -> None:
        weight = weight_of(result, items)
        if isinstance(result, Sum):
            self.sum = weigh(as_number(result.value), weight) + (0.0 if self.sum is None else self.sum)
            return
        weight = weight * (weight > EMPTY_WEIGHT)
        self.total = self.total + weigh(as_number(result.value), weight)
        self.weight = self.weight + weight

    def merge(self, world: World) -> Score:
        total, weight = float(self.total), float(self.weight)
        own_sum = None if self.sum is None else float(self.sum)
        totals, weights, sums = zip(*world.gather((total, weight, own_sum), "the validation scores"))
        if all(each is None for each in sums):
            return Score(ratio(sum(totals), sum(weights)), ratio(total, weight), ratio(weight, sum(weights), 0.0))
        own = (own_sum or 0.0) + ratio(total, sum(weights), 0.0)
        return Score(sum(each or 0.0 for each in sums) + ratio(sum(totals), sum(weights), 0.0), own, 1.0)


def _is_torchmetric(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _parts(metric: Any) -> list[Any]:
    return list(metric.modules()) if isinstance(metric, torch.nn.Module) else []


def _compute_over_ranks(metric: Any) -> Any:
    with ExitStack() as stack:
        for part in _parts(metric):
            if not getattr(part, "sync_on_compute", True):
                stack.enter_context(part.sync_context())
        return metric.compute()


def _require_one_number(metric: Any, result: Any) -> None:
    value = result.value if isinstance(result, Mean | Sum) else result
    if not is_one_number(value):
        raise ValueError(
            f"The metric {metric_name(metric)} must give one number, but gave {form_of(value)}. "
            "Reduce it, e.g. with .mean()."
        )


def require_same_metrics(metrics: Sequence[Any], world: World) -> None:
    """Scores are merged by their place in the list."""
    names = [metric_name(metric) for metric in metrics]
    world.require_same({"the metrics": names}, "Give every rank the same metrics, in the same order.")


def try_metrics(metrics: Sequence[Any], output: Any, target: Any, loss: Evaluation, world: World) -> None:
    """Catch a metric of the wrong form on a training batch, before an epoch is spent."""
    refuse_shifted_targets(metrics, output, target, loss)
    for metric in metrics:
        required_output(output)
        if not isinstance(metric, WholeSet) and not _is_torchmetric(metric):
            result = 0.0
            # It may only work on what the model gives in eval mode, and no other rank must wait for it then.
            with (
                torch.no_grad(),
                swapped(world, "alone", True),
                swapped(world, "standing_in", True),
                suppress(Exception),
            ):
                result = metric(output, *spread(target))
            _require_one_number(metric, result)


class Scorer:
    """The loss and the metrics of one validation pass. `mergers` outlast it, with what they have found out."""

    def __init__(
        self,
        metrics: Sequence[Any],
        world: World,
        mergers: dict[int, Merger],
        find_axes: Callable[[], list[int | None] | None],
    ) -> None:
        self.world, self.mergers, self.find_axes = world, mergers, find_axes
        self.metrics = [self._private(metric) if _is_torchmetric(metric) else metric for metric in metrics]
        self.loss, self.averages = _Average(), [_Average() for _ in metrics]
        self.predictions = Predictions() if any(isinstance(each, WholeSet) for each in metrics) else None
        self.first = True

    def add(
        self, loss: Mean | Sum, evaluation: Evaluation, output: Any, target: Any, items: int, keys: np.ndarray | None
    ) -> None:
        """Take in one batch, or with 0 `items` a stand-in. All ranks call this together."""
        self.loss.add(loss, items)
        if self.first:
            refuse_shifted_targets(self.metrics, output, target, evaluation)
            self.first = False
        if self.predictions and items:
            self.predictions.add(output, target, items, keys)
        for metric, average in zip(self.metrics, self.averages):
            arguments = required_output(output), *spread(target)
            if _is_torchmetric(metric):
                if items:
                    metric.update(*arguments)
            elif not isinstance(metric, WholeSet):
                average.add(self._of_batch(metric, arguments, items), items)

    def _of_batch(self, metric: Any, arguments: tuple[Any, ...], items: int) -> Mean | Sum:
        fn = metric.fn if isinstance(metric, OfMean) else metric
        if is_built_in(fn):
            return counted(fn, *arguments)
        if id(metric) not in self.mergers:
            subject = Subject(f"The metric {metric_name(metric)}", fn, partial(_require_one_number, metric))
            self.mergers[id(metric)] = Merger(subject, self.world)
        merger = self.mergers[id(metric)]
        return merger.merged(
            merger.call(Batch(arguments, count_items(arguments[:2], items), items > 0, axes=self.find_axes()))
        )

    def merge(self) -> list[Score]:
        """The scores over all ranks, the loss first."""
        scores = [self.loss.merge(self.world)]
        output, target = self.predictions.merge(self.world, False) if self.predictions else (None, None)
        for metric, average in zip(self.metrics, self.averages):
            if isinstance(metric, WholeSet):
                whole = math.nan if output is None else metric(output, target)
            elif _is_torchmetric(metric):
                with warnings.catch_warnings():  # an empty shard is no reason to warn
                    warnings.filterwarnings("ignore", ".*called before the ``update`` method")
                    whole = _compute_over_ranks(metric)
            elif isinstance(metric, OfMean):
                whole = metric.finish(float(average.merge(self.world).value))
            else:
                scores.append(average.merge(self.world))
                continue
            _require_one_number(metric, whole)
            value = float(whole.value if isinstance(whole, Mean | Sum) else whole)
            scores.append(Score(value, value, float(self.world.rank == 0)))
        return scores

    def _private(self, metric: Any) -> Any:
        """A fresh copy of a torchmetrics object that merges its state through this world, and no other."""
        metric = copy.deepcopy(metric)
        for part in _parts(metric):
            part.to(self.world.device)
            part.dist_sync_fn, part.distributed_available_fn = self._gather_state, lambda: self.world.size > 1
        metric.reset()
        return metric

    def _gather_state(self, state: torch.Tensor, group: object = None) -> list[torch.Tensor]:
        parts = self.world.gather(state.cpu(), "the state of a metric")
        return [part.to(state.device) for part in parts if part.numel()] or [state]
