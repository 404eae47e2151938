"""Fused optimizer kernels, used wherever they give the result that the user's settings would."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from ..base.device import FUSING_DEVICES
from ..base.torch_private import fused_adam_step
from .groups import parameters_of


def is_left_open(opt: Optimizer) -> bool:
    """Whether torch has a fused kernel for `opt`, and the user passed neither `fused` nor `foreach`."""
    unset = opt.defaults.get("fused", False) is None and opt.defaults.get("foreach") is None
    return unset and type(opt) in (Adam, AdamW, SGD, Adagrad)


def choose_kernels(opt: Optimizer) -> None:
    """Fuse if that is safe for the parameters as they are now."""
    devices = ("cpu",) if isinstance(opt, Adagrad) else FUSING_DEVICES
    # Fused kernels reject complex numbers, and fused SGD silently skips half-precision updates.
    safe = not opt.defaults.get("differentiable") and all(
        type(p) is nn.Parameter
        and p.dtype in (torch.float32, torch.float64)
        and p.device.type in devices
        and p.layout == torch.strided
        and (p.is_contiguous() or (p.ndim == 4 and p.is_contiguous(memory_format=torch.channels_last)))
        for p in parameters_of(opt)
    )
    _set_fused(opt, safe)


def step(opt: Optimizer, closure: Callable[[], object] | None) -> None:
    """The step of a fused optimizer, unfused if the kernel would get these gradients wrong."""
    if not _suits_fused(opt):
        _set_fused(opt, False)
        try:
            plain_step(opt, closure)
        finally:
            _set_fused(opt, True)
    elif closure is not None or not fused_adam_step(opt):
        plain_step(opt, closure)


def plain_step(opt: Optimizer, closure: Callable[[], object] | None) -> None:
    """`opt.step`, which need not take a closure."""
    if closure is None:
        opt.step()
    else:
        opt.step(closure)  # type: ignore[arg-type]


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
