"""What a validation pass collects on each rank, and how the ranks' parts are merged."""

import copy
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..base.world import Number, World
from ..data.batches import spread
from .losses import Mean, Sum, as_number, ratio, weigh, weight_of
from .metrics import OfMean, WholeSet, metric_name
from .predictions import Predictions, required_output


@dataclass
class Score:
    """A value over all ranks, this rank's own value, and the share that the latter has in the former."""

    value: Number = math.nan
    own: Number = math.nan
    share: Number = 0.0
    weight: Number = 1.0  # of a batch over all ranks: its items or counted targets, or 1 for a summed loss


class _Average:
    """A running weighted mean, or sum."""

    def __init__(self) -> None:
        self.total: Number = 0.0
        self.weight: Number = 0.0
        self.summed = False

    def add(self, result: Mean | Sum, items: int) -> None:
        weight, self.summed = weight_of(result, items), isinstance(result, Sum)
        self.total = self.total + weigh(as_number(result.value), weight)
        self.weight = self.weight + weight

    def merge(self, world: World) -> Score:
        total, weight = float(self.total), float(self.weight)
        totals, weights, summed = zip(*world.gather((total, weight, self.summed), "the validation scores"))
        if any(summed):
            return Score(sum(totals), total, 1.0)
        return Score(ratio(sum(totals), sum(weights)), ratio(total, weight), ratio(weight, sum(weights), 0.0))


def _is_torchmetric(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _one_number(metric: Any, result: Any) -> Mean | Sum:
    result = result if isinstance(result, Mean | Sum) else Mean(result, None)
    shape = tuple(getattr(result.value, "shape", ()))
    if math.prod(shape) != 1 or not hasattr(result.value, "__float__"):
        got = f"shape {shape}" if shape else type(result.value).__name__
        raise ValueError(
            f"The metric {metric_name(metric)} must give one number, but gave {got}. Reduce it, e.g. with .mean()."
        )
    return result


def try_metrics(metrics: Sequence[Any], output: Any, target: Any) -> None:
    """Catch a metric of the wrong form on a training batch, before an epoch is spent."""
    for metric in metrics:
        required_output(output)
        if not isinstance(metric, WholeSet) and not _is_torchmetric(metric):
            result = 0.0
            with torch.no_grad(), suppress(Exception):  # it may only work on what the model gives in eval mode
                result = metric(output, *spread(target))
            _one_number(metric, result)


class Scorer:
    """The loss and the metrics of one validation pass."""

    def __init__(self, metrics: Sequence[Any], world: World) -> None:
        self.world = world
        self.metrics = [self._private(metric) if _is_torchmetric(metric) else metric for metric in metrics]
        self.loss, self.averages = _Average(), [_Average() for _ in metrics]
        self.predictions = Predictions() if any(isinstance(each, WholeSet) for each in metrics) else None

    def add(self, loss: Mean | Sum, output: Any, target: Any, items: int, keys: np.ndarray | None) -> None:
        """Take in one real batch."""
        self.loss.add(loss, items)
        if self.predictions:
            self.predictions.add(output, target, items, keys)
        for metric, average in zip(self.metrics, self.averages):
            required_output(output)
            if _is_torchmetric(metric):
                metric.update(output, *spread(target))
            elif not isinstance(metric, WholeSet):
                fn = metric.fn if isinstance(metric, OfMean) else metric
                average.add(_one_number(metric, fn(output, *spread(target))), items)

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
                    whole = metric.compute()
            elif isinstance(metric, OfMean):
                whole = metric.finish(float(average.merge(self.world).value))
            else:
                scores.append(average.merge(self.world))
                continue
            value = float(_one_number(metric, whole).value)
            scores.append(Score(value, value, float(self.world.rank == 0)))
        return scores

    def _private(self, metric: Any) -> Any:
        """A fresh copy of a torchmetrics object that merges its state through this world, and no other."""
        metric = copy.deepcopy(metric)
        metric.reset()
        parts: Any = metric.to(self.world.device).modules() if isinstance(metric, torch.nn.Module) else ()
        for part in parts:
            part.dist_sync_fn, part.distributed_available_fn = self._gather_state, lambda: self.world.size > 1
        return metric

    def _gather_state(self, state: torch.Tensor, group: object = None) -> list[torch.Tensor]:
        parts = self.world.gather(state.cpu(), "the state of a metric")
        return [part.to(state.device) for part in parts if part.numel()] or [state]
