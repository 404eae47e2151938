"""A learner's optimizers: their layer groups, rates, weight decay, accumulation and loss scaling."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..base.swapping import swapped
from . import fused
from .decay import sparing
from .gradients import Gradients
from .groups import Layers, LearningRate, groups_by_kind, parameters_of, split_parameters, spread_rates
from .managed import ManagedOptimizer
from .steps import Alternating, OptFunc, Turn
from .strategy import Mismatch

if TYPE_CHECKING:
    from ..learner import Learner


class Optimizers:
    """One optimizer, or one per turn of an `Alternating` step. They are made at first use, and outlive a fit."""

    def __init__(self, learn: "Learner") -> None:
        self.learn = learn
        self.made: list[ManagedOptimizer] = []
        self.made_for: Sequence[Turn] = ()
        self.made_decaying_all = True  # the learner's `wd_bn_bias` at that time
        self.assigned = False  # the user made the optimizer, so it is never replaced
        self.split_at: Layers = []
        self.accumulate = 1  # batches per update
        self.in_fit = False

    def __iter__(self) -> Iterator[ManagedOptimizer]:
        if not self.made:
            self._make(None)
        return iter(self.made)

    def __getitem__(self, turn: int) -> ManagedOptimizer:
        return self.made[turn]

    @property
    def layer_groups(self) -> list[list[nn.Parameter]]:
        """The model's parameters, as `split` has grouped them."""
        return split_parameters(self.learn.bare_model, self.split_at)

    @property
    def accumulating(self) -> bool:
        """Whether some batches' gradients wait for the rest of their update."""
        return any(each.gradients.batches for each in self.made)

    @contextmanager
    def accumulating_over(self, batches: int) -> Iterator[None]:
        """Update once per so many batches, for the length of a block."""
        with swapped(self, "accumulate", batches):
            yield

    def is_update_due(self, num_batch: int) -> bool:
        """Whether this batch of an epoch is the last of an update."""
        return (num_batch + 1) % self.accumulate == 0

    def drop_unfinished_update(self) -> None:
        """Clear the gradients of an accumulation that a stop has cut short."""
        for each in self.made:
            if each.gradients.batches:
                each.gradients.clear()

    def parameters(self) -> list[nn.Parameter]:
        """Every parameter that the optimizers made so far hold."""
        return parameters_of(*(each.opt for each in self.made))

    def assign(self, opt: Optimizer | None) -> None:
        """Use the user's own optimizer, or with None make a new one when it is needed."""
        self._refuse_in_fit()
        self.assigned = opt is not None
        if opt is None:
            self.made = []
        else:
            self.made = [each for each in self.made if each.opt is opt] or [ManagedOptimizer(opt, may_fuse=False)]

    def split(self, layers: Layers) -> None:
        """Take new layer groups, keeping the optimizer's state, its rate, and any groups from outside the model."""
        self._refuse_in_fit()
        if self.assigned:
            raise ValueError("split cannot regroup an optimizer that was assigned. Set learn.opt = None first.")
        split_parameters(self.learn.model, layers)  # a mistake must show before anything changes
        self.split_at = layers
        if not self.made or self._turns():
            return
        self.made[0].set_decay(None)
        old = self.made[0].opt
        self._make(None)
        new = self.made[0].opt
        if "lr" in old.param_groups[0]:
            for group in new.param_groups:
                group["lr"] = old.param_groups[0]["lr"]
        inside = set(self.learn.model.parameters())
        for group in old.param_groups:
            if inside.isdisjoint(group["params"]):
                new.add_param_group(group)
                new.state.update({p: old.state[p] for p in group["params"] if p in old.state})

    def configure(self, lr: LearningRate, wd: float | None) -> None:
        """Give the optimizers a fit's learning rate and weight decay; None leaves theirs."""
        turns = self._turns()
        wanted = [p for turn in turns for p in turn.parameters()] or self.learn.model.parameters()
        outdated = list(turns) != list(self.made_for) or not set(wanted) <= set(self.parameters())
        if self.assigned and not self.learn.wd_bn_bias:
            raise ValueError(
                "wd_bn_bias=False cannot regroup an optimizer that was assigned. Set learn.opt = None, or leave "
                "wd_bn_bias out and give your optimizer a group with weight_decay=0."
            )
        if self.made and self.made_decaying_all != self.learn.wd_bn_bias and not self.assigned:
            self.split(self.split_at)  # the same layers, grouped anew
            outdated |= bool(turns)
        if outdated and not self.assigned:
            self._make(lr)
        for each, scale in zip(self, [turn.lr_scale for turn in turns] or [1.0]):
            groups, by_kind = each.opt.param_groups, self._groups_by_kind(each)
            if by_kind and isinstance(lr, slice):
                raise ValueError(
                    f"lr={lr} spreads rates from the first layers to the last, but group {min(by_kind)} of this "
                    "optimizer holds a kind of parameter, such as biases, from several depths. "
                    f"Pass one rate, or a list with a rate for each of its {len(groups)} groups."
                )
            if lr is not None:
                each.set_rates(lr, scale)
            each.set_decay(wd, by_kind)
        self._warn_of_untrained_loss()

    def place(self) -> None:
        """Follow the model to its device."""
        for each in self.made:
            each.place()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Hold the optimizers for a fit, which starts and ends without gradients."""
        for each, scaler in zip_longest(self, self._scalers()):
            each.gradients = Gradients(each.opt, scaler)
            each.gradients.clear()
        self.in_fit = True
        try:
            yield
        finally:
            self.in_fit = False
            for each in self.made:
                each.gradients.clear()
                each.modes.paused = []

    @contextmanager
    def training_pass(self) -> Iterator[None]:
        """Hold the optimizers that have modes in train mode."""
        with ExitStack() as stack:
            for each in self.made:
                stack.enter_context(each.modes.training_pass())
            yield

    @contextmanager
    def evaluating(self, changes_weights: bool = False) -> Iterator[None]:
        """Hold them in eval mode, as validating, saving and loading need."""
        with ExitStack() as stack:
            for each in self.made:
                stack.enter_context(each.modes.evaluating(changes_weights))
            yield

    def state_dict(self) -> dict[str, Any]:
        """The tensors are the live ones, not copies."""
        if not self.made:
            return {}
        first, *others = (each.opt.state_dict() for each in self.made)
        return {
            "opt": first,
            "other_opts": others,
            "opt_names": [type(each.opt).__name__ for each in self.made],
            "opt_notes": [
                {
                    "own_decay": each.own_decay,
                    "unscheduled": each.unscheduled,
                    "wrapped": each.wrapped_states(),
                    "spared": each.spared,
                }
                for each in self.made
            ],
            "scalers": [scaler.state_dict() for scaler in self._scalers()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A schedule's rates are taken over only while one is running; otherwise those from before it."""
        saved_opts = [state["opt"], *state["other_opts"]]
        for each, name, saved, notes in zip(self, state["opt_names"], saved_opts, state["opt_notes"]):
            groups = each.opt.param_groups  # a wrapper such as Lookahead may save them under a key of its own
            if notes.get("spared", []) != each.spared:
                raise Mismatch(f"holds {name} state for another wd_bn_bias or other layer groups")
            if name != type(each.opt).__name__ or _sizes(groups) != _sizes(saved.get("param_groups", groups)):
                raise Mismatch(f"holds {name} state that does not fit this optimizer and its layer groups")
            scheduled = bool(each.unscheduled)
            each.load(saved, notes.get("wrapped", ()))
            each.own_decay, each.unscheduled = dict(notes["own_decay"]), dict(notes["unscheduled"])
            if scheduled:
                each.begin_schedule()
            else:
                each.end_schedule()
            each.place()
        for scaler, saved in zip(self._scalers(), state["scalers"]):
            scaler.load_state_dict(saved)

    def _turns(self) -> Sequence[Turn]:
        return self.learn.step.turns if isinstance(self.learn.step, Alternating) else ()

    def _groups_by_kind(self, each: ManagedOptimizer) -> set[int]:
        """The groups that `split` or `wd_bn_bias` has made follow the layer groups, whatever they hold."""
        if len(each.opt.param_groups) == 1 or each.spared or (self.split_at and not self.assigned):
            return set()
        return groups_by_kind(self.learn.bare_model, each.opt)

    def _make(self, lr: LearningRate) -> None:
        """Make the optimizers for the model as it is now, keeping the state of earlier ones."""
        self._refuse_in_fit()
        groups, turns = self.layer_groups, self._turns()
        if not groups:
            raise ValueError("The model has no parameters to train.")
        if turns:
            made = [self._make_one(turn.opt_func or self.learn.opt_func, [turn.parameters()], lr) for turn in turns]
        else:
            made = [self._make_one(self.learn.opt_func, groups, lr)]
        for new, old in zip(made, self.made):
            new.scaler = old.scaler
            if type(new.opt) is type(old.opt):
                new.opt.state.update({p: old.opt.state[p] for p in parameters_of(new.opt) if p in old.opt.state})
        self.made, self.made_for, self.assigned = made, turns, False
        self.made_decaying_all = self.learn.wd_bn_bias

    def _make_one(self, opt_func: OptFunc, groups: list[list[nn.Parameter]], lr: LearningRate) -> ManagedOptimizer:
        make = partial(_new_optimizer, opt_func, lr, len(groups))
        if not self.learn.wd_bn_bias:
            return sparing(make, groups, self.learn.bare_model)
        opt = make(list(groups[0]) if len(groups) == 1 else [{"params": list(group)} for group in groups])
        return ManagedOptimizer(opt, fused.is_left_open(opt))

    def _scalers(self) -> list[torch.GradScaler]:
        """One per optimizer with fp16, and none otherwise."""
        scalers = []
        if self.learn.amp_dtype == torch.float16:
            for each in self.made:
                each.scaler = each.scaler or torch.GradScaler(self.learn.device.type)
                scalers.append(each.scaler)
        return scalers

    def _refuse_in_fit(self) -> None:
        if self.in_fit:
            raise RuntimeError("The optimizer cannot be replaced or split during a fit. Do it between two fits.")

    def _warn_of_untrained_loss(self) -> None:
        loss_func = self.learn.loss_func
        if not isinstance(loss_func, nn.Module):
            return
        if {p for p in loss_func.parameters() if p.requires_grad} - set(self.parameters()):
            warnings.warn(
                "The loss has parameters that no optimizer holds. To train them, make the loss a module of "
                "the model; otherwise call loss_func.requires_grad_(False).",
                stacklevel=2,
            )


def _new_optimizer(opt_func: OptFunc, lr: LearningRate, layer_groups: int, parameters: list[Any]) -> Optimizer:
    options = {}
    rate = inspect.signature(opt_func).parameters.get("lr")
    if rate and rate.default is rate.empty:
        options["lr"] = spread_rates(1e-3 if lr is None else lr, layer_groups)[-1]
    opt = opt_func(parameters, **options)
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt_func must make a torch optimizer, but made {type(opt).__name__}.")
    return opt


def _sizes(groups: Sequence[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
