"""Objects with `update`, `compute` and `reset`, as torchmetrics and torcheval have them, merged through a world."""

import copy
import warnings
from contextlib import ExitStack
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any

import torch

from ..base.world import World
from ..data.batches import cpu_copy, to_device


def is_torchmetric(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def members(metric: Any) -> dict[str, Any]:
    """The metrics in a `MetricCollection`, by the keys of its result; nothing for any other metric."""
    return dict(metric.items()) if isinstance(metric, torch.nn.ModuleDict) and is_torchmetric(metric) else {}


def can_merge(metric: Any) -> bool:
    """Whether such an object has a way to join the states of several ranks."""
    return hasattr(metric, "merge_state") or _syncs_itself(metric)


def _syncs_itself(metric: Any) -> bool:
    return isinstance(metric, torch.nn.Module) and any(hasattr(part, "dist_sync_fn") for part in metric.modules())


class FreshCopy:
    """A copy of a metric with no state, which merges through this world, and no other."""

    def __init__(self, metric: Any, world: World) -> None:
        self.metric, self.world = copy.deepcopy(metric), world
        self.parts: list[Any] = list(self.metric.modules()) if _syncs_itself(metric) else []
        if hasattr(metric, "to"):
            self.metric.to(world.device)
        for part in self.parts:
            part.dist_sync_fn, part.distributed_available_fn = partial(_gather_state, world), lambda: world.size > 1
        self.metric.reset()
        # torchmetrics merges lists entry by entry, which fails or hangs if ranks have seen unequal numbers of items.
        self.lists: list[tuple[Any, str]] = []
        for part in self.parts:
            states = getattr(part, "metric_state", {})
            if states and all(isinstance(state, list) for state in states.values()):
                part.distributed_available_fn = lambda: False
                self.lists += [(part, name) for name in states]
        self.lengths = [[0] * len(self.lists)]  # of those lists, after each batch

    def update(self, *arguments: Any) -> None:
        self.metric.update(*arguments)
        self.lengths.append([len(getattr(part, name)) for part, name in self.lists])

    def compute(self) -> Any:
        """The result over all ranks, which call this together."""
        if self.lists and self.world.size > 1:
            self._join_lists()
        if not self.parts and self.world.size > 1:
            self._merge_states()
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())  # an empty shard is no reason to warn
            warnings.filterwarnings("ignore", ".*called before the ``update`` method")
            for part in self.parts:
                if not getattr(part, "sync_on_compute", True):
                    stack.enter_context(part.sync_context(distributed_available=part.distributed_available_fn))
            return self.metric.compute()

    def _merge_states(self) -> None:
        """Every rank merges in the same order, so that all round alike."""
        states = self.world.gather(cpu_copy(vars(self.metric)), "the state of a metric")
        ranks = [copy.copy(self.metric) for _ in states]
        for metric, state in zip(ranks, states):
            vars(metric).update(to_device(state, self.world.device))
        self.metric.reset()
        self.metric.merge_state(ranks)

    def _join_lists(self) -> None:
        """Give every rank all ranks' entries, in the order of their batches."""
        own = [
            [cpu_copy(getattr(part, name)[start:end]) for (part, name), start, end in zip(self.lists, before, after)]
            for before, after in pairwise(self.lengths)
        ]
        ranks = self.world.gather(own, "the state of a metric")
        batches = [batch for step in zip_longest(*ranks) for batch in step if batch is not None]
        for place, (part, name) in enumerate(self.lists):
            setattr(part, name, to_device([entry for batch in batches for entry in batch[place]], self.world.device))


def _gather_state(world: World, state: torch.Tensor, group: object = None) -> list[torch.Tensor]:
    parts = world.gather(state.cpu(), "the state of a metric")
    return [part.to(state.device) for part in parts if part.numel()] or [state]
