"""`MixUp`: train on blends of two items."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..base.randomness import derive_seed
from ..data.batches import leaves, map_leaves, spread
from ..loop.callback import Callback, Changes
from ..loop.steps import first_loss
from ..scores.losses import Mean, Sum, as_number, ratio, weigh
from ..scores.merging.gathering import gather_batch
from ..scores.merging.torch_losses import declare, is_torch_loss


class MixUp(Callback):
    """Blend each training item with the one before it in the batch, by a weight drawn from Beta(`alpha`, `alpha`).

    Float targets are blended alike. For class labels, the loss is the same blend of the losses against both labels.
    """

    _raises_flags = False
    changes_training = True

    def __init__(self, alpha: float = 0.4) -> None:
        if not isinstance(alpha, int | float) or not 0 < alpha < np.inf:
            raise ValueError(f"MixUp needs an alpha above 0, such as 0.4; got {alpha!r}.")
        self.alpha = alpha

    def on_batch_begin(self, train: bool, iteration: int, last_input: Any, last_target: Any, **_: object) -> Changes:
        if not train:
            return None
        learn, run = self.learn, self.learn.current_run
        self._check(last_input, last_target)
        generator = np.random.default_rng(derive_seed(learn.seed, "mixup", learn.epochs_seen, iteration))
        drawn = float(generator.beta(self.alpha, self.alpha))
        weight = max(drawn, 1 - drawn)  # of the item itself
        other_input, other_target = self._partners((last_input, last_target))

        def blend(own: Tensor, other: Tensor) -> Tensor:
            return other.lerp(own, weight)

        if _all_float(last_target):
            target, run.losses.in_training = map_leaves(blend, last_target, other_target), None
        else:
            target = (*spread(last_target), *spread(other_target))
            run.losses.in_training = MixedLoss(learn.loss_func, weight)
        return {"last_input": map_leaves(blend, last_input, other_input), "last_target": target}

    def _partners(self, batch: Any) -> Any:
        """The whole batch moved on by one row. Only each rank's last row has to travel."""
        world = self.learn.world
        idle = world.gather(self.learn.state.stand_in, "MixUp, which every rank needs")
        busy = [rank for rank in range(world.size) if not idle[rank]]
        before = max((rank for rank in busy if rank < world.rank), default=busy[-1])

        def rolled(rows: Tensor) -> Tensor:
            others = rows.roll(1, 0)
            others[0] = gather_batch(rows[-1:])[before]
            return others

        return map_leaves(rolled, batch)

    def _check(self, inputs: Any, target: Any) -> None:
        learn = self.learn
        if not learn.current_run.batch_form:
            raise ValueError("MixUp needs batches that are pairs (x, y). Have the collate_fn make such pairs.")
        if not _all_float(inputs):
            raise ValueError(
                "MixUp blends inputs, so all must be float tensors; token ids and categories cannot be blended. "
                "Convert integer images in dl_tfms."
            )
        sizes = {part.shape[:1] if isinstance(part, Tensor) else () for part in leaves((inputs, target))}
        if sizes != {(learn.state.n_items,)} and not learn.state.stand_in:
            raise ValueError("MixUp needs inputs and targets that are tensors with a row per item on their first axis.")
        if first_loss(learn) and not _all_float(target):
            raise ValueError(
                "MixUp takes the loss against two class labels, which it cannot do inside a compute_loss. "
                "Use a loss_func, or one-hot float targets."
            )
        if sum(isinstance(each, MixUp) for each in learn.current_run.events.callbacks) > 1:
            raise ValueError("There are two MixUps among the callbacks. Remove one.")


class MixedLoss:
    """`weight` times the loss against the items' own targets, and the rest of that against their partners'."""

    def __init__(self, loss_func: Callable[..., Any], weight: float) -> None:
        self.loss_func, self.weight = loss_func, weight

    def __call__(self, output: Any, *targets: Any) -> Any:
        half = len(targets) // 2
        return map_leaves(self._blend, self._loss(output, *targets[:half]), self._loss(output, *targets[half:]))

    def _loss(self, *args: Any) -> Any:
        result = self.loss_func(*args)
        return declare(self.loss_func, args, result) if is_torch_loss(self.loss_func) else result

    def _blend(self, own: Any, other: Any) -> Any:
        if isinstance(own, Mean) and own.count is not None:
            # The two counts, as of labels that are not ignored, are equal over all ranks, but not on each.
            own_count = self.weight * as_number(own.count)
            count = own_count + (1 - self.weight) * as_number(other.count)
            share = ratio(own_count, count, self.weight)
            return Mean(weigh(own.value, share) + weigh(other.value, 1 - share), count)
        if isinstance(own, Mean | Sum):
            return type(own)(self._blend(own.value, other.value))
        return self.weight * own + (1 - self.weight) * other


def _all_float(tree: Any) -> bool:
    return all(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in leaves(tree))
