"""What this rank's loss counts for in a training step: the one exchange that ranks make before backward."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.world import Number
from ..scores.losses import Mean, Sum, as_number, ratio, weigh, weight_of
from ..scores.merging.evaluation import Evaluation
from ..scores.merging.merger import Merger
from ..scores.scoring import Score
from .state import State
from .strategy import Strategy


@dataclass(slots=True)
class WeighedStep:
    """The `objective` is this rank's `loss` with the callbacks' changes. The totals are over all ranks."""

    loss: Mean | Sum
    score: Score
    objective: Tensor
    weight: Number  # zero for a batch that is skipped or stands in
    total_weight: Number
    total_objective: Number
    idle: bool
    anyone_idle: bool


def weigh_step(merger: Merger, evaluation: Evaluation, state: State, strategy: Strategy) -> WeighedStep:
    """All ranks call this together. Most losses need one exchange, which also tells whether any rank needs more."""
    counts = not (state.skip_bwd or state.stand_in)
    if not merger.must_settle and (step := _weigh(merger.guess(evaluation, counts), evaluation, state, strategy)):
        return step
    step = _weigh(merger.settle(evaluation, counts), evaluation, state, strategy)
    assert step is not None
    return step


def _weigh(loss: Mean | Sum | None, evaluation: Evaluation, state: State, strategy: Strategy) -> WeighedStep | None:
    """None if this rank, or another, cannot tell its part alone."""
    exchange, what = strategy.world.sum_numbers, strategy.describe_step()
    if loss is None:
        exchange([1.0, *[0.0] * 7], what, 2)
        return None
    weight = weight_of(loss, state.n_items)
    used = 0.0 if state.skip_bwd else weight
    idle = not isinstance(used, Tensor) and used == 0
    own = as_number(loss.value)
    objective, added = _with_changes(loss.value, evaluation.value, state.last_loss, isinstance(loss, Sum))
    changed = own if objective is loss.value else as_number(objective)
    extra = 0.0 if added is None else weigh(as_number(added), used)
    amounts = [0.0, float(idle), weight, used, weigh(own, weight), weigh(changed, used), extra, extra * extra]
    doubts, idlers, total, total_used, value, total_objective, extras, squares = exchange(amounts, what, 2)
    if doubts:
        return None
    if isinstance(loss, Sum):
        if added is not None:
            surplus = _surplus(extras, squares, total_used, value, loss.value.dtype)
            objective, total_objective = objective - surplus * added, total_objective - surplus * extras
        total = total_used = 1.0
    score = Score(ratio(value, total), own if state.n_items else torch.nan, ratio(weight, total, 0.0), total)
    return WeighedStep(
        loss, score, objective, used, total_used, ratio(total_objective, total_used, 0.0), idle, bool(idlers)
    )


def _with_changes(merged: Tensor, own: Tensor, changed: Tensor, summed: bool) -> tuple[Tensor, Tensor | None]:
    """Callbacks have made `changed` of this rank's `own` loss. Do the same to `merged`, and return what they added."""
    if changed is own:
        return merged, None
    if merged is own and not summed:
        return changed, None
    slope = None
    if own.requires_grad and changed.requires_grad:
        (slope,) = torch.autograd.grad(changed, own, retain_graph=True, allow_unused=True)
    if slope is None:
        return changed, None
    added = changed - slope * own
    return added + slope * merged, added if summed else None


def _surplus(extras: Number, squares: Number, ranks: Number, loss: Number, dtype: torch.dtype) -> Number:
    """How much to take back of what callbacks added to a summed loss.

    What is the same on all ranks, as a penalty on the weights is, counts once and not once per rank.
    """
    mean = ratio(extras, ranks, 0.0)
    variance = ratio(squares, ranks, 0.0) - mean * mean
    rounding = (8 * torch.finfo(dtype).eps) ** 2 * (loss * loss + mean * mean) + 1e-14 * mean * mean
    return (variance <= rounding) * (1 - ratio(1.0, ranks, 1.0))
