"""One torch optimizer, and what learnlite keeps beside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from . import fused
from .gradients import Gradients
from .groups import parameters_of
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

    def set_decay(self, wd: float | None) -> None:
        """Use `wd` in every group, or with None the optimizer's own."""
        if "weight_decay" not in self.opt.param_groups[0]:
            if wd:
                raise ValueError(f"{type(self.opt).__name__} has no weight decay; leave wd out.")
            return
        for index, group in enumerate(self.opt.param_groups):
            own = self.own_decay.pop(index, group["weight_decay"])
            if wd is None:
                group["weight_decay"] = own
            else:
                self.own_decay[index] = own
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
            for p in parameters_of(self.opt)
            for value in self.opt.state.get(p, {}).values()
        )
        if moved:
            self.opt.load_state_dict(self.opt.state_dict())

    def step(self, closure: Callable[[], object] | None) -> None:
        """Update the weights."""
        if self.may_fuse and self.opt.defaults["fused"]:
            fused.step(self.opt, closure)
        else:
            fused.plain_step(self.opt, closure)
