"""What happens to one training batch: which losses are computed, and which optimizers step."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .groups import parameters_of

if TYPE_CHECKING:
    from ..learner import Learner
    from .run import Run

ComputeLoss = Callable[[Any, Any], Any]
Forward = Callable[[Any, Any], Any]
OptFunc = Callable[..., Optimizer]


class Step:
    """The standard step: forward, backward, update. Subclass it and override `__call__` for another."""

    def __call__(self, loop: "Run") -> None:
        if loop.backward():  # False while gradients are still being accumulated
            loop.update()


class ClosureStep(Step):
    """Steps through `opt.step(closure)`. The closure returns the loss over all ranks.

    It is chosen by itself for optimizers that require a closure, such as L-BFGS. Pass it for a sharpness-aware one.
    """

    def __call__(self, loop: "Run") -> None:
        gradients = loop.optimizers[0].gradients
        # The first evaluation comes before `step`, so that callbacks can still skip the update.
        loop.backward()
        evaluated: list[Tensor | None] | None = [x if x is None else x.clone() for x in _point(gradients.opt)]

        def closure() -> Any:
            # It serves the first call, unless the optimizer has moved since, as a sharpness-aware one has.
            nonlocal evaluated
            served = evaluated is not None and all(map(_equal, evaluated, _point(gradients.opt)))
            evaluated = None
            if not served:
                gradients.clear()
                with torch.enable_grad():
                    loop.backward()
            return torch.as_tensor(gradients.objective, dtype=torch.float64)

        loop.update(closure)


def _point(opt: Optimizer) -> list[Tensor | None]:
    """Weights and gradients. Only their values tell of a change, since one through `.data` leaves no other sign."""
    trained = [p for p in parameters_of(opt) if p.requires_grad]
    return [x if x is None else x.detach() for p in trained for x in (p, p.grad)]


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return torch.equal(a.to_dense(), b.to_dense())


@dataclass(eq=False)
class Turn:
    """One optimizer's part of an `Alternating` step: the modules that it trains, and `compute_loss(model, batch)`.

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

    def __call__(self, loop: "Run") -> None:
        state = loop.state
        owned = [set(parameters_of(each.opt)) for each in loop.optimizers]
        flags = state.skip_bwd, state.skip_step, state.skip_zero
        for index, turn in enumerate(self.turns):
            state.turn = index
            state.skip_bwd, state.skip_step, state.skip_zero = flags
            resting = [p for p in set().union(*owned) - owned[index] if p.requires_grad]
            try:
                for p in resting:
                    p.requires_grad = False
                if loop.backward(turn.compute_loss):
                    loop.update()
            finally:
                for p in resting:
                    p.requires_grad = True
        state.turn = 0


def choose_step(learn: "Learner") -> Step:
    """The learner's step, or else the one that suits its optimizer."""
    step = learn.step
    if step is None:
        closure = inspect.signature(type(learn.opt).step).parameters.get("closure")
        step = ClosureStep() if closure and closure.default is closure.empty else Step()
    if isinstance(step, ClosureStep) and (learn.amp_dtype == torch.float16 or learn.optimizers.accumulate > 1):
        raise ValueError("A closure step cannot be combined with Accumulate or to_fp16 (to_bf16 works).")
    return step


def first_loss(learn: "Learner") -> ComputeLoss | None:
    """The `compute_loss` that is recorded and validated, if there is one."""
    if learn.compute_loss is None and isinstance(learn.step, Alternating):
        return learn.step.turns[0].compute_loss
    return learn.compute_loss


def require_loss(learn: "Learner") -> None:
    """Refuse a learner that has no loss to call."""
    if learn.loss_func is None and first_loss(learn) is None:
        raise ValueError("There is no loss. Give Learner a loss_func, such as F.cross_entropy, or a compute_loss.")
    if isinstance(learn.loss_func, type):
        name = learn.loss_func.__name__
        raise TypeError(f"loss_func is the class {name}; pass an instance, {name}().")
