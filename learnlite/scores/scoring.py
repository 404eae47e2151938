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
from ..data.batches import cpu_copy, join_rows, spread
from .losses import Mean, Sum, as_number, ratio, weigh, weight_of
from .metrics import OfMean, WholeSet, metric_name


@dataclass
class Score:
    """A value over all ranks, this rank's own value, and the share that the latter has in the former."""

    value: Number = math.nan
    own: Number = math.nan
    share: Number = 0.0


class Predictions:
    """Outputs and targets, kept on the CPU."""

    def __init__(self) -> None:
        self.parts: list[tuple[Any, int, Any]] = []

    def add(self, output: Any, target: Any, items: int, keys: np.ndarray | None) -> None:
        self.parts.append((cpu_copy((_required(output), target)), items, keys))

    def merge(self, world: World, once_each: bool) -> tuple[Any, Any]:
        """All ranks' rows, in dataset order where the indices are known, and else in the order dealt."""
        ranks = world.gather(self.parts, "the predictions")
        parts = [own[step] for step in range(max(map(len, ranks))) for own in ranks if step < len(own)]
        if not parts:
            return None, None
        batches, rows, keys = zip(*parts)
        return join_rows(batches, _dataset_order(keys, rows, once_each), sum(rows))


def _required(output: Any) -> Any:
    if output is None:
        raise ValueError("Metrics and predictions need compute_loss to return (loss, output, target).")
    return output


def _dataset_order(keys: Sequence[Any], rows: Sequence[int], once_each: bool) -> torch.Tensor | None:
    if keys[0] is None:
        return None
    # Without automatic batching, one key stands for a whole batch, or is a list of indices.
    flat = [np.asarray(each.tolist()).ravel() if each.dtype == object else each for each in keys]
    if any(each.dtype.kind != "i" or len(each) not in (1, n) for each, n in zip(flat, rows)):
        return None
    indices = np.concatenate([np.broadcast_to(each, n) for each, n in zip(flat, rows)])
    if (np.diff(indices) > 0).all():
        return None
    if once_each and len(indices) == sum(map(len, flat)):
        return torch.from_numpy(np.unique(indices, return_index=True)[1])
    return torch.from_numpy(np.argsort(indices, kind="stable"))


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
        _required(output)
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
            _required(output)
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
