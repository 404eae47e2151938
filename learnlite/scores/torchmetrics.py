"""Objects with `update`, `compute` and `reset`, as torchmetrics has them, merged through a world."""

import copy
import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..base.world import World


def is_torchmetric(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def members(metric: Any) -> dict[str, Any]:
    """The metrics in a `MetricCollection`, by the keys of its result; nothing for any other metric."""
    return dict(metric.items()) if isinstance(metric, torch.nn.ModuleDict) and is_torchmetric(metric) else {}


def fresh_copy(metric: Any, world: World) -> Any:
    """A copy with no state, which merges through this world, and no other."""
    metric = copy.deepcopy(metric)
    for part in _parts(metric):
        part.to(world.device)
        part.dist_sync_fn, part.distributed_available_fn = partial(_gather_state, world), lambda: world.size > 1
    metric.reset()
    return metric


def compute_over_ranks(metric: Any) -> Any:
    """The result of a `fresh_copy`. All ranks call this together."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())  # an empty shard is no reason to warn
        warnings.filterwarnings("ignore", ".*called before the ``update`` method")
        for part in _parts(metric):
            if not getattr(part, "sync_on_compute", True):
                stack.enter_context(part.sync_context())
        return metric.compute()


def _parts(metric: Any) -> list[Any]:
    return list(metric.modules()) if isinstance(metric, torch.nn.Module) else []


def _gather_state(world: World, state: torch.Tensor, group: object = None) -> list[torch.Tensor]:
    parts = world.gather(state.cpu(), "the state of a metric")
    return [part.to(state.device) for part in parts if part.numel()] or [state]
