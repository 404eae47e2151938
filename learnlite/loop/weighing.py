"""What this rank's loss counts for in a training step. Ranks sum their weights and losses once before backward."""

from dataclasses import dataclass
from typing import NamedTuple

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
    total_objective: Number  # times the total weight
    idle: bool
    anyone_idle: bool


class _Amounts(NamedTuple):
    """What each rank adds to the sum. The host reads the first `ON_HOST`; the others may stay on a GPU."""

    unsure: Number = 0.0  # it cannot tell its part of the loss alone
    idle: Number = 0.0
    weight: Number = 0.0
    used_weight: Number = 0.0
    loss: Number = 0.0  # times its weight, as are the rest
    objective: Number = 0.0
    added: Number = 0.0  # by callbacks, to a summed loss
    added_squared: Number = 0.0


ON_HOST = 2


def weigh_step(merger: Merger, evaluation: Evaluation, state: State, strategy: Strategy) -> WeighedStep:
    """All ranks call this together. The sum also tells whether any rank needs the others to find its part."""
    if not merger.must_settle:
        guess = merger.guess(evaluation, state.counts)
        if guess is None:
            strategy.world.sum_numbers(_Amounts(unsure=1.0), strategy.prepare_step(), ON_HOST)
        elif step := _weigh(guess, evaluation, state, strategy, certain=merger.is_torchs):
            return step
    step = _weigh(merger.settle(evaluation, state.counts), evaluation, state, strategy)
    assert step is not None
    return step


def _weigh(
    loss: Mean | Sum, evaluation: Evaluation, state: State, strategy: Strategy, certain: bool = False
) -> WeighedStep | None:
    """None if another rank is unsure, which none can be of a `certain` loss."""
    summed = isinstance(loss, Sum)
    weight = weight_of(loss, state.n_items)
    used = 0.0 if state.skip_bwd else weight
    idle = not isinstance(used, Tensor) and used == 0
    own = as_number(loss.value)
    objective, addition = _with_changes(loss.value, evaluation.value, state.last_loss, summed)
    weighed = weighed_objective = weigh(own, weight)
    if objective is not loss.value or state.skip_bwd:  # on a GPU, each of these numbers costs kernels
        weighed_objective = weigh(as_number(objective), used)
    added = 0.0 if addition is None else weigh(as_number(addition), used)
    amounts = _Amounts(0.0, float(idle), weight, used, weighed, weighed_objective, added, added * added)
    description = strategy.prepare_step()
    if certain and strategy.may_skip_meeting():
        sums = _Amounts(0.0, 0.0, *strategy.world.sum_numbers(amounts[ON_HOST:], description, on_host=0))
    else:
        sums = _Amounts(*strategy.world.sum_numbers(amounts, description, ON_HOST))
    if sums.unsure:
        return None
    total_objective = sums.objective
    if addition is not None:
        surplus = _surplus(sums, loss.value.dtype)
        objective = objective - surplus * addition
        total_objective = total_objective - surplus * sums.added
    total, total_used = (1.0, 1.0) if summed else (sums.weight, sums.used_weight)
    score = Score(ratio(sums.loss, total), own if state.n_items else torch.nan, ratio(weight, total, 0.0), total)
    return WeighedStep(loss, score, objective, used, total_used, total_objective, idle, bool(sums.idle))


def _with_changes(merged: Tensor, own: Tensor, changed: Tensor, summed: bool) -> tuple[Tensor, Tensor | None]:
    """Callbacks have made `changed` of this rank's `own` loss. Do the same to `merged`.

    Beside a sum, what they added is returned too.
    """
    if changed is own:
        return merged, None
    if merged is own and not summed:
        return changed, None
    slope = None
    if own.requires_grad and changed.requires_grad:
        (slope,) = torch.autograd.grad(changed, own, retain_graph=True, allow_unused=True)
    if slope is None:
        return changed, None
    addition = changed - slope * own
    return addition + slope * merged, addition if summed else None


def _surplus(sums: _Amounts, dtype: torch.dtype) -> Number:
    """The share to take back of what callbacks added to a summed loss.

    If three ranks added 0.7, 0.4 and 0.9, those come from their batches, and all count. If each added 0.7, that is
    one penalty on the weights, and two thirds of it are taken back.
    """
    ranks = sums.used_weight
    mean = ratio(sums.added, ranks, 0.0)
    variance = ratio(sums.added_squared, ranks, 0.0) - mean * mean
    rounding = (8 * torch.finfo(dtype).eps) ** 2 * (sums.loss * sums.loss + mean * mean) + 1e-14 * mean * mean
    return (variance <= rounding) * (1 - ratio(1.0, ranks, 1.0))
