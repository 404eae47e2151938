"""One optimizer's gradients: weighted over ranks and accumulated batches, scaled for fp16, applied."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..base.world import Number
from ..scores.losses import Sum, as_number, ratio, weight_of
from ..scores.merging.evaluation import Evaluation
from ..scores.merging.merger import Merger
from ..scores.scoring import Score
from .groups import parameters_of
from .state import State
from .strategy import Role, Strategy
from .weighing import WeighedStep, weigh_step


class Gradients:
    """Builds the gradient that one process would get from all ranks' batches since the last update."""

    def __init__(self, opt: Optimizer, scaler: torch.GradScaler | None = None) -> None:
        self.opt, self.scaler = opt, scaler
        self.objectives: list[tuple[Number, Number]] = []  # of the latest window's batches: a total and its weight
        self.window: tuple[Number, Number] | None = None  # counts of its first batch, and of all so far
        self.batches = 0  # in the window
        self.summed = False  # a batch of the window had a summed loss; any other then had a loss of zero
        self.keeping = False  # a callback skipped the last zeroing
        self.kept: list[tuple[Tensor, Tensor]] = []

    @property
    def objective(self) -> Number:
        """The latest loss over all ranks, with the callbacks' changes. A NaN earlier in the window stays visible."""
        *earlier, latest = (ratio(total, weight, 0.0) for total, weight in self.objectives)
        return latest + 0.0 * sum(earlier)

    def add(self, merger: Merger, evaluation: Evaluation, state: State, strategy: Strategy, closes: bool) -> Score:
        """Back-propagate `state.last_loss`. Once a batch `closes` the window, the gradients are complete."""
        if self.keeping:
            self._set_aside()
        role: Role = "full" if state.counts else "absent"
        if strategy.world.size == 1 and closes and not self.batches:
            strategy.prepare_step()
            loss = merger.merged(evaluation)
            objective, anyone_idle = state.last_loss, False
            own = as_number(loss.value)
            score = Score(own, own, 1.0, weight_of(loss, state.n_items))
            self.objectives = [(own if objective is loss.value else as_number(objective), 1.0)]
        else:
            step = weigh_step(merger, evaluation, state, strategy)
            score, anyone_idle = step.score, step.anyone_idle
            objective = self._scaled_for_window(step, strategy.world.size)
            role = "weightless" if step.idle and state.counts else role
        if self.scaler:
            objective = self.scaler.scale(objective)
        strategy.backward(objective, role, closes, anyone_idle)
        if closes:
            self._close()
        return score

    def overflowed(self) -> bool:
        """Adjust the loss scale of fp16, and say whether it was too large for these gradients."""
        if not (self.scaler and self._present()):
            return False
        one = torch.ones((), device=self._present()[0].device)
        before = self.scaler.scale(one)  # `get_scale` would wait for the GPU each time
        self.scaler.update()
        return bool(self.scaler.scale(one) < before)

    def state_dict(self) -> dict[str, Any]:
        """The gradients that `skip_zero` has kept, by the index of their parameter."""
        return {"kept": {i: p.grad for i, p in enumerate(parameters_of(self.opt)) if p.grad is not None}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        parameters = parameters_of(self.opt)
        for i, grad in state["kept"].items():
            parameters[i].grad = grad.to(parameters[i].device)
        self.keeping = bool(state["kept"])

    def clear(self) -> None:
        """Drop the gradients, and any half-filled window."""
        self.window, self.batches, self.summed, self.keeping = None, 0, False, False
        if type(self.opt).zero_grad is not Optimizer.zero_grad:
            self.opt.zero_grad()
            return
        for group in self.opt.param_groups:  # what `zero_grad` does, without its profiler calls
            for p in group["params"]:
                p.grad = None

    def _scaled_for_window(self, step: WeighedStep, ranks: int) -> Tensor:
        """This rank's objective, such that the ranks' average gradient is this batch's part of the update."""
        self.objectives = [*self.objectives[: self.batches], (step.total_objective, step.total_weight)]
        self.batches += 1
        scale = step.weight * ranks
        if isinstance(step.loss, Sum):
            self.summed = True
        else:
            # The window's count is unknown until it closes, so its first batch's count stands in until then.
            if self.window:
                self.window = self.window[0], self.window[1] + step.total_weight
            else:
                self.window = _one_if_zero(step.total_weight), step.total_weight
            scale = scale / self.window[0]
        return step.objective * scale if isinstance(scale, Tensor) or scale != 1.0 else step.objective

    def _close(self) -> None:
        if self.window and self.batches > 1 and not self.summed:
            correction = ratio(*self.window, 1.0)
            for p in parameters_of(self.opt):  # one frozen in mid-window has missed the exchange
                p.grad = p.grad.mul_(correction) if p.grad is not None and p.requires_grad else None
        self.window, self.batches, self.summed = None, 0, False
        if self.scaler and self._present():
            self.scaler.unscale_(self.opt)
        for owner, kept in self.kept:
            owner.grad = kept if owner.grad is None else kept + owner.grad
        self.kept = []

    def _set_aside(self) -> None:
        """Gradients kept from an earlier step are complete already, and must not be scaled again."""
        self.kept = [(p, p.grad.clone()) for p in parameters_of(self.opt) if p.grad is not None]
        self.clear()

    def _present(self) -> list[Tensor]:
        return [p.grad for p in parameters_of(self.opt) if p.grad is not None]


def _one_if_zero(weight: Number) -> Number:
    return weight + (weight == 0)  # no branch, so that a GPU is not read
