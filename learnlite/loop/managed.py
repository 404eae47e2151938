"""One torch optimizer, and what learnlite keeps beside it."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from torch.optim import Optimizer

from . import fused
from .gradients import Gradients
from .groups import LearningRate, parameters_of, spread_rates
from .modes import Modes

SCHEDULED = ("lr", "momentum", "betas")


class ManagedOptimizer:
    """Nothing is hidden in `opt` itself. The dicts here go by the index of a parameter group."""

    def __init__(self, opt: Optimizer, may_fuse: bool) -> None:
        self.opt, self.may_fuse = opt, may_fuse
        self.gradients = Gradients(opt)
        self.modes = Modes(opt)
        self.scaler: torch.GradScaler | None = None  # kept from one fp16 fit to the next
        self.own_decay: dict[int, float] = {}  # what a fit's `wd` has replaced
        self.unscheduled: dict[int, dict[str, Any]] = {}  # what a schedule has replaced
        self.spared: list[int] = []  # the groups of biases and norms that `wd_bn_bias=False` has set apart
        self.followers: list[int] = []  # those of them that are in one layer group with the group before

    def set_rates(self, lr: LearningRate, scale: float) -> None:
        """Give each group the rate of its layer group."""
        groups = self.opt.param_groups
        rates = spread_rates(lr, len(groups) - len(self.followers))
        for index in self.followers:
            rates.insert(index, rates[index - 1])
        for group, rate in zip(groups, rates):
            group["lr"] = rate * scale

    def set_decay(self, wd: float | None, by_kind: Collection[int] = ()) -> None:
        """Use `wd`, or with None the optimizer's own. A group that was set apart to have no decay keeps none."""
        if "weight_decay" not in self.opt.param_groups[0]:
            if wd:
                raise ValueError(f"{type(self.opt).__name__} has no weight decay; leave wd out.")
            return
        groups = self.opt.param_groups
        own = [self.own_decay.pop(index, group.get("weight_decay", 0.0)) for index, group in enumerate(groups)]
        for index, group in enumerate(groups):
            spared = index in self.spared or (not own[index] and (any(own) or index in by_kind))
            if wd is None or spared:
                group["weight_decay"] = own[index]
            else:
                self.own_decay[index] = own[index]
                group["weight_decay"] = wd

    def begin_schedule(self) -> None:
        """Note the settings that a schedule changes, in each group that has no such note yet."""
        for index, group in enumerate(self.opt.param_groups):
            if index not in self.unscheduled:
                self.unscheduled[index] = {key: group[key] for key in SCHEDULED if key in group}

    def end_schedule(self) -> None:
        """Put those settings back."""
        for index, settings in self.unscheduled.items():
            group = self.opt.param_groups[index]
            group.update(settings)
            group.pop("initial_lr", None)  # or the next scheduler would start from it
        self.unscheduled = {}

    def place(self) -> None:
        """Choose the kernels, and bring the state to the parameters' device."""
        if self.may_fuse:
            fused.choose_kernels(self.opt)
        moved = any(
            isinstance(value, torch.Tensor) and value.device != p.device
            for opt in (self.opt, *self.wrapped())
            for p in parameters_of(opt)
            for value in opt.state.get(p, {}).values()
        )
        if moved:
            self.load(self.opt.state_dict(), self.wrapped_states())

    def wrapped_states(self) -> list[dict[str, Any]]:
        """The state of the optimizers that `opt` wraps, which its own `state_dict` seldom holds."""
        return [{} if inner.state is self.opt.state else inner.state_dict() for inner in self.wrapped()]

    def load(self, state: dict[str, Any], wrapped_states: Sequence[dict[str, Any]]) -> None:
        """Load the states. That replaces an optimizer's groups and state, so what was shared is shared again."""
        opt = self.opt
        links = [
            (each, each.param_groups[0] is opt.param_groups[0], each.state is opt.state) for each in self.wrapped()
        ]
        if type(opt).load_state_dict is Optimizer.load_state_dict:
            state = {**state, "param_groups": [_quick_to_search(group) for group in state["param_groups"]]}
        opt.load_state_dict(state)
        for (inner, shares_groups, shares_state), saved in zip(links, chain(wrapped_states, repeat({}))):
            if saved:
                inner.load_state_dict(saved)
            if shares_groups and inner.param_groups is not opt.param_groups:
                inner.param_groups = opt.param_groups
            if shares_state:
                inner.state = opt.state

    def spare(self) -> None:
        """Before an update, take the decay off biases and norms again: a schedule of it writes to every group."""
        for index in self.spared:
            self.opt.param_groups[index]["weight_decay"] = 0.0

    def step(self, closure: Callable[[], object] | None) -> None:
        """Update the weights."""
        self.spare()
        if self.may_fuse and self.opt.defaults["fused"]:
            fused.step(self.opt, closure)
        else:
            fused.plain_step(self.opt, closure)

    def wrapped(self) -> list[Optimizer]:
        """The optimizers that `opt` wraps, as Lookahead does."""
        return [value for value in vars(self.opt).values() if isinstance(value, Optimizer)]


def _quick_to_search(saved_group: dict[str, Any]) -> dict[str, Any]:
    """torch looks each parameter's number up in this list, which takes quadratic time. A dict does as well."""
    numbers = dict.fromkeys(saved_group["params"])
    listed_twice = len(numbers) < len(saved_group["params"])  # which torch only warns of
    return saved_group if listed_twice else {**saved_group, "params": numbers}
