"""Layer groups, and the learning rate that each one gets."""

from collections.abc import Sequence

import numpy as np
from torch import nn
from torch.optim import Optimizer

LearningRate = float | slice | Sequence[float] | None
Layers = Sequence[nn.Module | Sequence[nn.Module]]


def parameters_of(*optimizers: Optimizer) -> list[nn.Parameter]:
    """Every parameter that the optimizers hold."""
    return [p for opt in optimizers for group in opt.param_groups for p in group["params"]]


def split_parameters(model: nn.Module, layers: Layers) -> list[list[nn.Parameter]]:
    """The model's parameters in groups. A module starts a new group; a list of modules is one."""
    modules = list(model.modules())
    explicit = all(isinstance(entry, list | tuple) for entry in layers)
    group_of: dict[int, int] = {}
    for index, entry in enumerate(layers):
        named = entry if isinstance(entry, list | tuple) else [entry]
        for layer in named:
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


def groups_by_kind(model: nn.Module, opt: Optimizer) -> set[int]:
    """The groups that set a kind of parameter apart, such as biases and norms, from others of the same layers."""
    layer_of = {p: index for index, module in enumerate(model.modules()) for p in module.parameters(recurse=False)}
    layers = [[layer_of[p] for p in group["params"] if p in layer_of] for group in opt.param_groups]
    spans = {index: (min(own), max(own)) for index, own in enumerate(layers) if own}
    decays = any(group.get("weight_decay") for group in opt.param_groups)
    found = set()
    for index, (first, last) in spans.items():
        group = opt.param_groups[index]
        mingles = any(other != index and first <= end and start <= last for other, (start, end) in spans.items())
        if mingles and (all(p.ndim < 2 for p in group["params"]) or (decays and not group.get("weight_decay"))):
            found.add(index)
    return found


def spread_rates(lr: LearningRate, groups: int) -> list[float]:
    """One rate per layer group. `slice(a, b)` is geometric; `slice(b)` gives earlier groups a tenth."""
    if isinstance(lr, slice) and lr.start is None:
        rates = [lr.stop / 10] * (groups - 1) + [lr.stop]
    elif isinstance(lr, slice):
        rates = [*np.geomspace(lr.start, lr.stop, groups)[:-1], lr.stop]
    elif np.ndim(lr) == 0:  # type: ignore[arg-type]
        rates = [lr] * groups
    else:
        rates = list(lr)  # type: ignore[arg-type]
    if len(rates) != groups or not all(rate >= 0 for rate in rates):
        raise ValueError(
            f"lr must be a rate of 0 or more, a slice, or one rate for each of {groups} group(s); got {lr}."
        )
    return [float(rate) for rate in rates]
