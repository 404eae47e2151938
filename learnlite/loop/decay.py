"""`wd_bn_bias=False`: which parameters are spared the weight decay, and their groups in the optimizer."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from . import fused
from .managed import ManagedOptimizer

NORM = re.compile(r"Norm(alization)?(?![a-z])")
"""Libraries' norm layers share no base class, but do share this: BatchNorm2d, LlamaRMSNorm, RMSNormGated."""
REMEDY = "Leave wd_bn_bias out."


def biases_and_norms(model: nn.Module) -> set[nn.Parameter]:
    """Parameters with the word `bias` in their name, and those of norm layers."""
    return {
        p
        for module in model.modules()
        for name, p in module.named_parameters(recurse=False)
        if "bias" in name.split("_") or _belongs_to_norm(p, module)
    }


def _belongs_to_norm(p: nn.Parameter, module: nn.Module) -> bool:
    names = [kind.__name__ for kind in type(module).__mro__ if NORM.search(kind.__name__)]
    if any(name.endswith(("LayerNorm", "RMSNorm", "NormBase")) for name in names):
        return True
    return bool(names) and p.squeeze().ndim < 2  # a WeightNormConv's kernel is no norm's scale


def sparing(
    make: Callable[[Any], Optimizer], layers: Sequence[list[nn.Parameter]], model: nn.Module
) -> ManagedOptimizer:
    """An optimizer with a group for each layer group's weights, followed by one for its biases and norms."""
    exempt = biases_and_norms(model)
    groups: list[dict[str, Any]] = []
    spared, followers = [], []
    for layer in layers:
        if decayed := [p for p in layer if p not in exempt]:
            groups.append({"params": decayed})
        if rest := [p for p in layer if p in exempt]:
            spared.append(len(groups))
            if decayed:
                followers.append(len(groups))
            groups.append({"params": rest, "weight_decay": 0.0})
    wanted = _contents(groups)
    try:
        opt = make(groups)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"opt_func failed on the groups of wd_bn_bias=False ({error}). {REMEDY}") from error
    if not all("weight_decay" in group for group in opt.param_groups):
        raise ValueError(f"{type(opt).__name__} has no weight_decay, so wd_bn_bias=False cannot apply. {REMEDY}")
    if _contents(opt.param_groups) != wanted:
        raise ValueError(f"opt_func does not keep the groups that it is given, as wd_bn_bias=False needs. {REMEDY}")
    managed = ManagedOptimizer(opt, fused.is_left_open(opt))
    managed.spared, managed.followers = spared, followers
    return managed


def _contents(groups: Sequence[dict[str, Any]]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]
