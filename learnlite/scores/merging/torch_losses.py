"""torch's own losses, each of which ends in one sum or mean whose count follows from its arguments."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...base.world import Number
from ..losses import Mean, Sum

CLASS_LOSSES = ("cross_entropy", "nll_loss")
TORCH_LOSSES = {
    name: {parameter.name: parameter.default for parameter in inspect.signature(fn).parameters.values()}
    for name, fn in inspect.getmembers(F, inspect.isfunction)
    if "reduction" in inspect.signature(fn).parameters
}
"""The parameters of each, with their defaults."""
MODULES = {nn.CrossEntropyLoss: "cross_entropy", nn.NLLLoss: "nll_loss", nn.CTCLoss: "ctc_loss"}
"""Those that average over something else than the output's values."""


def is_torch_loss(fn: object) -> bool:
    """Whether `fn` is one of them: a module, a function, or that with some keywords."""
    if isinstance(fn, nn.Module):
        return type(fn).__module__ == nn.MSELoss.__module__
    if isinstance(fn, partial) and not fn.args:
        fn = fn.func
    name = getattr(fn, "__name__", "")
    return name in TORCH_LOSSES and getattr(F, name) is fn


def declare(fn: Any, args: Sequence[Any], result: Tensor) -> Mean | Sum:
    """The `result` of `fn(*args)`, where `is_torch_loss(fn)`, with what it counts for."""
    if isinstance(fn, nn.Module):
        name = MODULES.get(type(fn), "")
        options = {"reduction": fn.reduction}
        if name in CLASS_LOSSES:
            options.update(ignore_index=fn.ignore_index, weight=fn.weight)
    else:
        name, keywords = (fn.func.__name__, fn.keywords) if isinstance(fn, partial) else (fn.__name__, {})
        options = all_options(name, args, keywords)
    reduction, count = read_call(name, args, options)
    return Sum(result) if reduction == "sum" else Mean(result, count)


def all_options(name: str, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its name, with the defaults."""
    return {**TORCH_LOSSES[name], **dict(zip(TORCH_LOSSES[name], args)), **keywords}


def read_call(name: str, args: Sequence[Any], options: dict[str, Any]) -> tuple[str, Number]:
    """How one of torch's losses reduces, and what it averages over, or a number in proportion to that."""
    output = args[0] if args else options["input"]
    if options["reduction"] == "sum" or options.get("size_average") is False:
        return "sum", output.numel()
    if options["reduction"] == "batchmean":
        return "mean", len(output)
    if name == "ctc_loss":
        return "mean", output.shape[1]
    if name in ("mse_loss", "l1_loss") and options.get("weight") is not None:
        return "mean", options["weight"].sum()
    if name not in CLASS_LOSSES:
        return "mean", output.numel()
    target = args[1] if args[1:] else options["target"]
    ignored, class_weights = options["ignore_index"], options["weight"]
    if target.is_floating_point():  # class probabilities
        return "mean", target.numel() // output.shape[min(1, output.ndim - 1)]
    if class_weights is not None:
        kept = target != ignored
        return "mean", (class_weights[target.long() * kept] * kept).sum()
    if target.is_cpu and not torch.compiler.is_compiling():  # NumPy counts a small batch several times faster
        try:
            return "mean", target.numel() - int(np.count_nonzero(target.numpy() == ignored))
        except RuntimeError:  # inside `vmap`
            pass
    return "mean", (target != ignored).sum()


def with_l1_weight(options: dict[str, Any] | None) -> dict[str, Any] | None:
    """`F.l1_loss` leaves its `weight` out of what it tells a mode, which would then compute the loss without it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not F.l1_loss.__code__:
        frame = frame.f_back
    if frame is None or not options or options.get("weight") is not None:
        return options
    return {**options, "weight": frame.f_locals["weight"]}
