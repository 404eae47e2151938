"""Which modules are gathered as one unit, and which parameters go with each."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import nn

LARGE, SMALL = 1 / 4, 1 / 500
"""Shares of the model. A large block is searched for smaller ones, and a small one is not worth an exchange."""


def choose_units(model: nn.Module, kinds: Sequence[type[nn.Module]]) -> list[nn.Module]:
    """The modules of these classes, or else repeated blocks and large layers. Inner ones come first, the model last."""
    if kinds:
        if absent := [kind for kind in kinds if not any(isinstance(m, kind) for m in model.modules())]:
            raise ValueError(f"shard names {absent[0].__name__}, but the model has no module of that class.")
        units = [m for m in reversed(list(model.modules())) if isinstance(m, tuple(kinds))]
    else:
        units = list(_blocks(model, _size(model)))
    return [*(m for m in dict.fromkeys(units) if m is not model), model]


def _blocks(module: nn.Module, total: int) -> Iterator[nn.Module]:
    kinds = Counter(type(child) for child in module.children())
    for child in module.children():
        share, repeated = _size(child) / total, kinds[type(child)] > 1
        first = next(m for m in child.modules() if not any(m.children()))
        # FSDP hands a unit views of its inputs, which must not be changed in place.
        suitable = type(child).forward is not nn.Module.forward and not getattr(first, "inplace", False)
        if share > LARGE or not (repeated and suitable):
            yield from _blocks(child, total)
        if suitable and share > SMALL and (repeated or _size(child, recurse=False) / total > LARGE / 4):
            yield child


def _size(module: nn.Module, recurse: bool = True) -> int:
    return sum(p.numel() for p in module.parameters(recurse))


def owned_parameters(model: nn.Module, units: Sequence[nn.Module]) -> Iterator[list[nn.Parameter]]:
    """For each unit, those that it gathers. A tied weight goes to the innermost unit that has all its uses.

    FSDP takes one dtype at a time, no single numbers, and no weights that cuDNN moves about. Those stay out.
    """
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    places = Counter(m for _, m in model.named_modules(remove_duplicate=False))
    taken = {p for m in places if isinstance(m, nn.RNNBase) for p in m.parameters()}
    for unit in units:
        inside = Counter(p for _, p in unit.named_parameters(remove_duplicate=False))
        own = [p for p in inside if inside[p] * places[unit] == uses[p] and p not in taken and p.ndim and p.numel()]
        taken.update(own)
        sizes: Counter[torch.dtype] = Counter()
        for p in own:
            sizes[p.dtype] += p.numel()
        yield [p for p in own if p.dtype == sizes.most_common(1)[0][0] and p.is_floating_point()]
