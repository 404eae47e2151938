"""Take back what an idle rank's stand-in batch has changed in the model."""

import copy
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..base.torch_private import RunningNorm
from ..base.world import World
from ..data.batches import digest

_TORCHS_OWN = frozenset(vars(nn.Module()))


@contextmanager
def without_trace(
    world: World, roots: Iterable[nn.Module], n_items: int, synced: Collection[nn.Module]
) -> Iterator[None]:
    """Run a step in which some rank has no items. All ranks call this together.

    A change that a working rank has made too does not depend on the batch, and stays: a step counter,
    a cache, an average over all ranks. The statistics of the `synced` layers have left the stand-in out.
    """
    modules = [module for root in roots for module in root.modules()]
    before = {
        (index, name): _Before(module, name)
        for index, module in enumerate(modules)
        if module not in synced
        for name in _state_names(module)
    }
    yield
    changed = {} if n_items else {key: each for key, each in before.items() if each.has_changed()}
    sizes, keys = zip(*world.gather((n_items, list(changed)), "the end of a step with an idle rank"))
    asked = {key for own in keys for key in own}
    if not asked:
        return
    own = {key: before[key].change() for key in asked if key in before}
    working = [theirs for theirs, size in zip(world.gather(own, "the model's state"), sizes) if size]
    for key, each in changed.items():
        if each.counts_items(sizes) or all(theirs.get(key) != own[key] for theirs in working):
            each.restore()


def _state_names(module: nn.Module) -> list[str]:
    buffers = [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
    names = [name for name in vars(module) if name not in _TORCHS_OWN] + buffers
    return [name for name in names if _is_state(getattr(module, name))]


def _is_state(value: object) -> bool:
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.is_meta
    return type(value) in (int, float, bool, tuple) or isinstance(value, list | dict)


class _Before:
    """One buffer or attribute of a module, as it was before the step."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.value: Any = getattr(module, name)
        self.content: Any = self.value
        if isinstance(self.value, Tensor):
            self.content = self.value.detach().to("cpu", copy=True)
        elif isinstance(self.value, list | dict):
            self.content = copy.copy(self.value)

    def has_changed(self) -> bool:
        return getattr(self.module, self.name, None) is not self.value or self._changed_in_place()

    def change(self) -> tuple[int, int]:
        """Fingerprints of the old value and the new."""
        return digest(self.content), digest(getattr(self.module, self.name, None))

    def counts_items(self, sizes: Collection[int]) -> bool:
        """Whether it follows the batch even if ranks agree, as they do on counts when their batches have one size."""
        if isinstance(self.module, RunningNorm) or all(hasattr(self.module, m) for m in ("update", "compute", "reset")):
            return True
        old = self.content
        new: Any = getattr(self.module, self.name, None)
        if not all(isinstance(x, int | float) or (isinstance(x, Tensor) and x.numel() == 1) for x in (old, new)):
            return False
        old, new = (x.item() if isinstance(x, Tensor) else x for x in (old, new))
        return any(new - old == size > 1 for size in sizes)

    def restore(self) -> None:
        value = self.value
        setattr(self.module, self.name, value)
        if not self._changed_in_place():
            return
        if isinstance(value, list):
            value[:] = self.content
        elif isinstance(value, dict):
            value.clear()
            value.update(self.content)
        elif value.shape == self.content.shape:
            value.data.copy_(self.content)
        else:
            value.data = self.content.to(value.device)

    def _changed_in_place(self) -> bool:
        value = self.value
        if isinstance(value, Tensor):
            return digest(value) != digest(self.content)
        if isinstance(value, dict):
            return list(map(id, value.values())) != list(map(id, self.content.values()))
        return isinstance(value, list) and list(map(id, value)) != list(map(id, self.content))
