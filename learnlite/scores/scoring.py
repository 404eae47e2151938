"""What a validation pass collects on each rank, and how the ranks' parts are merged."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..base.randomness import private_random_state
from ..base.swapping import swapped
from ..base.world import Number, World
from ..data.batches import count_items, cpu_copy, spread
from .columns import Columns, listed_metrics, require_one_number
from .losses import EMPTY_WEIGHT, Mean, Sum, as_number, ratio, weigh, weight_of
from .merging.evaluation import Evaluation
from .merging.merger import Merger
from .merging.results import NoLoss, is_detections
from .merging.trials import Batch, Subject
from .metrics import OfMean, WholeSet, counted, is_built_in, metric_name
from .predictions import Predictions, required_output
from .shift import refuse_shifted_targets
from .torchmetrics import FreshCopy, can_merge, is_torchmetric

SAME_KEYS = "Give the same keys for every batch, or wrap the function in WholeSet."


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


def require_same_metrics(columns: Columns, world: World) -> None:
    """Scores are merged by their place in the list, and each must be one that can be merged."""
    names = [metric_name(metric) for metric in listed_metrics(columns.learn)]
    world.require_same({"the metrics": names}, "Give every rank the same metrics, in the same order.")
    for name, metric in zip(names, listed_metrics(columns.learn)):
        if isinstance(metric, type):
            raise TypeError(f"The metric {name} is a class. Pass an object of it: {name}(…).")
        if world.size > 1 and is_torchmetric(metric) and not can_merge(metric):
            raise TypeError(
                f"The metric {name} would score one rank's items only. Give it a method merge_state(others), as "
                "torcheval's have, derive it from torchmetrics.Metric, or write it as a function in WholeSet."
            )


def try_metrics(columns: Columns, output: Any, target: Any, loss: Evaluation, world: World, all_kinds: bool) -> None:
    """Catch a metric of the wrong form on a training batch, before an epoch is spent, and note its keys.

    With `all_kinds`, a `WholeSet` is tried too.
    """
    metrics = listed_metrics(columns.learn)
    refuse_shifted_targets(metrics, output, target, loss)
    if output is None and loss.entries:  # as from a detector, which gives its output in eval mode only
        return
    for metric in metrics:
        required_output(output)
        if isinstance(metric, WholeSet) and not all_kinds:
            continue
        # It may only work on what the model gives in eval mode, and no other rank must wait for it then.
        alone, off_the_record = swapped(world, "alone", True), swapped(world, "standing_in", True)
        try:
            with torch.no_grad(), alone, off_the_record:
                result = _on_one_batch(metric, output, target, world.device)
        except Exception:
            continue
        columns.note(metric, result)


def _on_one_batch(metric: Any, output: Any, target: Any, device: torch.device) -> Any:
    if isinstance(metric, WholeSet):
        return metric(*cpu_copy((output, target)))
    if is_torchmetric(metric):
        metric = FreshCopy(metric, World(device))
        # One batch may lack a class, and a bootstrap draws numbers.
        with warnings.catch_warnings(action="ignore"), private_random_state(0):
            metric.update(*_arguments(output, target))
            return metric.compute()
    return metric(*_arguments(output, target))


def _arguments(output: Any, target: Any) -> tuple[Any, ...]:
    """A list of targets is spread over a metric's arguments, unless it has an entry per image, as in detection."""
    return (output, target) if is_detections(output) else (output, *spread(target))


class Scorer:
    """The loss and the metrics of one validation pass. `mergers` outlast it, with what they have found out."""

    def __init__(
        self,
        columns: Columns,
        world: World,
        mergers: dict[int, list[Merger]],
        find_axes: Callable[[], list[int | None] | None],
    ) -> None:
        self.columns, self.world, self.mergers, self.find_axes = columns, world, mergers, find_axes
        self.metrics = listed_metrics(columns.learn)
        self.copies = {id(each): FreshCopy(each, world) for each in self.metrics if is_torchmetric(each)}
        self.loss = _Average()
        self.averages: defaultdict[tuple[int, int], _Average] = defaultdict(_Average)  # by metric and key
        self.predictions = Predictions() if any(isinstance(each, WholeSet) for each in self.metrics) else None
        self.first = self.has_loss = True

    def add(
        self, loss: Mean | Sum, evaluation: Evaluation, output: Any, target: Any, items: int, keys: np.ndarray | None
    ) -> None:
        """Take in one batch, or with 0 `items` a stand-in. All ranks call this together."""
        self.loss.add(loss, items)
        self.has_loss = not isinstance(loss, NoLoss)
        if self.first:
            refuse_shifted_targets(self.metrics, output, target, evaluation)
            self.first = False
        if not self.metrics:
            return
        if self.predictions and items:
            self.predictions.add(output, target, items, keys)
        arguments = _arguments(required_output(output), target)
        if items:
            for metric in self.copies.values():
                metric.update(*arguments)
        for place, metric in enumerate(self.metrics):
            if not isinstance(metric, WholeSet) and not is_torchmetric(metric):
                for key, result in enumerate(self._of_batch(metric, arguments, items)):
                    self.averages[place, key].add(result, items)

    def merge(self) -> list[Score]:
        """The scores over all ranks, the loss first."""
        scores = [replace(self.loss.merge(self.world), weight=float(self.has_loss))]
        output = target = None
        if self.predictions:
            output, target = self.predictions.merge(self.world, once_each=False, on_all_ranks=False)
        for place, metric in enumerate(self.metrics):
            if isinstance(metric, WholeSet):
                whole = self.world.on_rank_0(partial(_of_whole_set, metric, output, target), "a WholeSet metric")
            elif is_torchmetric(metric):
                whole = self.world.broadcast(cpu_copy(self.copies[id(metric)].compute()))  # it may draw numbers
            elif isinstance(metric, OfMean):
                whole = metric.finish(float(self.averages[place, 0].merge(self.world).value))
            else:
                keys = range(len(self.columns.keys.get(id(metric), ())) or 1)
                scores += [self.averages[place, key].merge(self.world) for key in keys]
                continue
            for number in self.columns.note(metric, whole):
                value = float(number.value if isinstance(number, Mean | Sum) else number)
                scores.append(Score(value, value, float(self.world.rank == 0)))
        return scores

    def _of_batch(self, metric: Any, arguments: tuple[Any, ...], items: int) -> list[Mean | Sum]:
        fn = metric.fn if isinstance(metric, OfMean) else metric
        if is_built_in(fn):
            return [counted(fn, *arguments)]
        batch = Batch(arguments, count_items(arguments[:2], items), items > 0, axes=self.find_axes())
        if id(metric) not in self.mergers:
            self.mergers[id(metric)] = [Merger(subject, self.world) for subject in self._subjects(metric, fn, batch)]
        return [merger.merged(merger.call(batch)) for merger in self.mergers[id(metric)]]

    def _subjects(self, metric: Any, fn: Callable[..., Any], batch: Batch) -> list[Subject]:
        """Each entry of a dict may merge in another way, so it counts as a metric of its own."""
        name = metric_name(metric)
        whole = Subject(f"The metric {name}", fn, partial(require_one_number, name))
        result = 0.0
        with whole.rehearsal(self.world) as rehearsal, suppress(Exception):  # the real call will raise it too
            result = rehearsal.run(lambda: fn(*batch.copy()), whole=True)
        self.columns.note(metric, result)
        keys = list(result) if isinstance(result, Mapping) else []
        self.world.require_same({f"the keys of the metric {name}": keys}, SAME_KEYS)
        entries = [replace(whole, name=f"{whole.name}[{key!r}]", fn=partial(_entry, fn, keys, key)) for key in keys]
        return entries or [whole]


def _of_whole_set(metric: WholeSet, output: Any, target: Any) -> Any:
    return math.nan if output is None else metric(output, target)


def _entry(fn: Callable[..., Any], keys: list[str], key: str, *arguments: Any) -> Any:
    result = fn(*arguments)
    if result.keys() != set(keys):
        raise ValueError(f"The metric {metric_name(fn)} gave the keys {keys}, and then {list(result)}. {SAME_KEYS}")
    return result[key]
