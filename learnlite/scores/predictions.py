"""The outputs and targets of a pass, collected on each rank and joined in order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..base.world import World
from ..data.batches import cpu_copy, join_rows


class Predictions:
    """Outputs and targets, kept on the CPU."""

    def __init__(self) -> None:
        self.parts: list[tuple[Any, int, Any]] = []

    def add(self, output: Any, target: Any, items: int, keys: np.ndarray | None) -> None:
        self.parts.append((cpu_copy((required_output(output), target)), items, keys))

    def merge(self, world: World, once_each: bool, on_all_ranks: bool) -> tuple[Any, Any]:
        """All ranks' rows, in dataset order where the indices are known, and else in the order dealt.

        Without `on_all_ranks`, only rank 0 gets them.
        """
        ranks = (world.gather if on_all_ranks else world.collect)(self.parts, "the predictions")
        self.parts = []
        steps = max(map(len, ranks), default=0)
        parts = [own[step] for step in range(steps) for own in ranks if step < len(own)]
        if not parts:
            return None, None
        batches, rows, keys = zip(*parts)
        order = _dataset_order(keys, rows, once_each)
        outputs, targets = zip(*batches)
        return join_rows(outputs, order, rows), join_rows(targets, order, rows)


def required_output(output: Any) -> Any:
    if output is None:
        raise ValueError(
            "Metrics and predictions need compute_loss to return (loss, output, target). "
            "get_preds can also be given forward=lambda model, batch: …."
        )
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
