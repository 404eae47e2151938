"""What happens to one training batch: which losses are computed, and which optimizers step."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from .callback import State
from .gradients import Gradients
from .optimizers import OptFunc, parameters_of

ComputeLoss = Callable[[Any, Any], Any]


class Operations(Protocol):
    """The part of the loop that a step drives."""

    state: State
    gradients: list[Gradients]

    def backward(self, compute_loss: ComputeLoss | None = None) -> bool: ...

    def update(self, closure: Callable[[], Any] | None = None) -> None: ...


class Step:
    """The standard step: forward, backward, update. Subclass it and override `__call__` for another."""

    def __call__(self, loop: Operations) -> None:
        if loop.backward():  # False while gradients are still being accumulated
            loop.update()


class ClosureStep(Step):
    """Steps through `opt.step(closure)`. The closure returns the loss over all ranks.

    It is chosen by itself for optimizers that require a closure, such as L-BFGS.
    """

    def __call__(self, loop: Operations) -> None:
        gradients = loop.gradients[0]
        # The first evaluation comes before `step`, so that callbacks can still skip the update.
        loop.backward()
        fresh = True

        def closure() -> Any:
            nonlocal fresh
            if not fresh:
                gradients.clear()
                loop.backward()
            fresh = False
            return torch.as_tensor(gradients.objective, dtype=torch.float64)

        loop.update(closure)


@dataclass
class Turn:
    """One player of an `Alternating` step: the modules that it trains, and `compute_loss(model, batch)`.

    `opt_func` defaults to the learner's, and `lr_scale` multiplies the fit's learning rate.
    """

    modules: nn.Module | Sequence[nn.Module]
    compute_loss: ComputeLoss
    opt_func: OptFunc | None = None
    lr_scale: float = 1.0

    def parameters(self) -> list[nn.Parameter]:
        """What this turn's optimizer holds."""
        modules: Iterable[nn.Module] = [self.modules] if isinstance(self.modules, nn.Module) else self.modules
        return list(nn.ModuleList(modules).parameters())


class Alternating(Step):
    """Gives each `Turn` its own optimizer, and runs them in order on every batch, as a GAN needs.

    The first turn's loss is the one recorded and validated. `learn.opts` holds the optimizers.
    """

    def __init__(self, *turns: Turn) -> None:
        if not turns or not all(isinstance(turn, Turn) for turn in turns):
            raise TypeError("Alternating takes one Turn(modules, compute_loss) per optimizer.")
        self.turns = turns

    def __call__(self, loop: Operations) -> None:
        state = loop.state
        owned = [set(parameters_of(gradients.opt)) for gradients in loop.gradients]
        flags = state.skip_bwd, state.skip_step, state.skip_zero
        for state.turn, turn in enumerate(self.turns):
            state.skip_bwd, state.skip_step, state.skip_zero = flags
            resting = [p for p in set().union(*owned) - owned[state.turn] if p.requires_grad]
            try:
                for p in resting:
                    p.requires_grad = False
                if loop.backward(turn.compute_loss):
                    loop.update()
            finally:
                for p in resting:
                    p.requires_grad = True
        state.turn = 0


def default_step(opt: Optimizer) -> Step:
    """The step that suits `opt`."""
    closure = inspect.signature(type(opt).step).parameters.get("closure")
    return ClosureStep() if closure and closure.default is closure.empty else Step()
