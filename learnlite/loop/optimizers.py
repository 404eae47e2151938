"""Layer groups, learning rates, and the choice of fused kernels."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from ..base.torch_private import fused_adam_step

LearningRate = float | slice | Sequence[float] | None
OptFunc = Callable[..., Optimizer]
UNSCHEDULED = "unscheduled"


def parameters_of(*optimizers: Optimizer) -> list[nn.Parameter]:
    """Every parameter that the optimizers hold."""
    return [p for opt in optimizers for group in opt.param_groups for p in group["params"]]


def split_parameters(model: nn.Module, layers: Sequence[Any]) -> list[list[nn.Parameter]]:
    """The model's parameters in groups. A module starts a new group; a list of modules is one."""
    modules = list(model.modules())
    explicit = all(isinstance(entry, list | tuple) for entry in layers)
    group_of: dict[int, int] = {}
    for index, entry in enumerate(layers):
        for layer in entry if isinstance(entry, list | tuple) else [entry]:
            if layer not in modules:
                raise ValueError(f"Cannot split at {type(layer).__name__}: it is no module of this model.")
            group_of[id(layer)] = index
    groups: list[list[nn.Parameter]] = [[] for _ in range(len(layers) + 1)]
    current, seen = 0, set()
    for module in modules:  # a module that is not named goes with the one before it
        if id(module) in group_of:
            current = group_of[id(module)] + (not explicit)
        fresh = [p for p in module.parameters(recurse=False) if p not in seen]
        groups[current] += fresh
        seen.update(fresh)
    return [group for group in groups if group]


def make_optimizer(
    opt_func: OptFunc, groups: Sequence[Sequence[nn.Parameter]], old: Optimizer | None, lr: LearningRate
) -> Optimizer:
    """A new optimizer, which takes over what `old` has learnt about the same parameters."""
    rate = inspect.signature(opt_func).parameters.get("lr")
    options = (
        {"lr": spread_rates(1e-3 if lr is None else lr, len(groups))[-1]} if rate and rate.default is rate.empty else {}
    )
    opt = opt_func([{"params": list(g)} for g in groups] if len(groups) > 1 else list(groups[0]), **options)
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt_func must make a torch optimizer, but made {type(opt).__name__}.")
    if old is not None and type(old) is type(opt):
        opt.state.update({p: old.state[p] for p in parameters_of(opt) if p in old.state})
    left_open = opt.defaults.get("fused", False) is None and opt.defaults.get("foreach") is None
    vars(opt)["learnlite_may_fuse"] = left_open and type(opt) in (Adam, AdamW, SGD, Adagrad)
    return opt


def spread_rates(lr: LearningRate, groups: int) -> list[float]:
    """One rate per layer group. `slice(a, b)` is geometric; `slice(b)` gives earlier groups a tenth."""
    if isinstance(lr, slice):
        first = lr.stop / 10 if lr.start is None else lr.start
        earlier = [first] * groups if lr.start is None else np.geomspace(first, lr.stop, groups).tolist()
        rates = [*earlier[:-1], lr.stop]
    else:
        rates = [lr] * groups if np.ndim(lr) == 0 else list(lr)  # type: ignore[arg-type]
    if len(rates) != groups or not all(rate >= 0 for rate in rates):
        raise ValueError(
            f"lr must be a rate of 0 or more, a slice, or one rate for each of {groups} group(s); got {lr}."
        )
    return [float(rate) for rate in rates]


def end_schedule(opt: Optimizer) -> None:
    """Put back the settings that a schedule has noted under `UNSCHEDULED`."""
    for group in opt.param_groups:
        if UNSCHEDULED in group:
            group.update(group.pop(UNSCHEDULED))
            group.pop("initial_lr", None)  # or the next scheduler would start from it


def prepare_optimizer(opt: Optimizer) -> None:
    """Choose fused kernels where they are safe, and bring the state to the parameters' device."""
    params = parameters_of(opt)
    if vars(opt).get("learnlite_may_fuse"):
        devices = ("cpu",) if isinstance(opt, Adagrad) else ("cpu", "cuda")
        # Fused kernels reject complex numbers, and fused SGD silently skips half-precision updates.
        safe = not opt.defaults.get("differentiable") and all(
            type(p) is nn.Parameter
            and p.dtype in (torch.float32, torch.float64)
            and p.device.type in devices
            and p.layout == torch.strided
            and (p.is_contiguous() or (p.ndim == 4 and p.is_contiguous(memory_format=torch.channels_last)))
            for p in params
        )
        _set_fused(opt, safe)
    moved = any(
        isinstance(value, torch.Tensor) and value.device != p.device
        for p in params
        for value in opt.state.get(p, {}).values()
    )
    if moved:
        opt.load_state_dict(opt.state_dict())


def step_optimizer(opt: Optimizer, closure: Callable[[], Any] | None) -> None:
    """`opt.step()`, unfused for any step whose gradients the fused kernel would get wrong."""
    fused = vars(opt).get("learnlite_may_fuse") and opt.defaults["fused"]
    unfuse = fused and not _suits_fused(opt)
    if fused and not unfuse and closure is None and fused_adam_step(opt):
        return
    if unfuse:
        _set_fused(opt, False)
    try:
        opt.step() if closure is None else opt.step(closure)
    finally:
        if unfuse:
            _set_fused(opt, True)


def _set_fused(opt: Optimizer, fused: bool) -> None:
    for settings in opt.defaults, *opt.param_groups:
        settings["fused"] = fused or None


def _suits_fused(opt: Optimizer) -> bool:
    for group in opt.param_groups:
        for p in group["params"]:
            grad = p.grad
            if grad is None or (grad.is_contiguous() and p.is_contiguous() and not grad.is_sparse):
                continue
            if grad.is_sparse or grad.stride() != p.stride():
                return False
        if group.get("momentum"):  # fused SGD starts all momentum buffers at once, or none
            started = {"momentum_buffer" in opt.state.get(p, ()) for p in group["params"] if p.grad is not None}
            if len(started) > 1:
                return False
    return True
