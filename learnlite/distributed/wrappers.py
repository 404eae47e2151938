"""What the two model wrappers share."""

import copy
from collections.abc import Iterator
from typing import Any, Self

from torch import nn

from ..base.torch_private import ConvertsWrapped


def _forwarded(name: str) -> Any:
    def method(self: "Forwarding", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.module, name)(*args, **kwargs)

    return method


class Forwarding(ConvertsWrapped):
    """Behaves as the wrapped model does, so that a callback need not know whether `learn.model` is wrapped."""

    module: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._own_names = frozenset([*dir(self), "module"])

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in ("module", "_own_names") or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self).get("_own_names")
        if own is None or name in own:
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    # The parts of the model go by its own names, without "module." before them.
    state_dict = _forwarded("state_dict")
    load_state_dict = _forwarded("load_state_dict")
    named_parameters = _forwarded("named_parameters")
    named_buffers = _forwarded("named_buffers")
    named_modules = _forwarded("named_modules")
    named_children = _forwarded("named_children")
    apply = _forwarded("apply")
    __setitem__ = _forwarded("__setitem__")
    __delitem__ = _forwarded("__delitem__")

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.module.train(mode)
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)

    def __len__(self) -> int:
        return len(self.module)

    def __bool__(self) -> bool:
        return bool(self.module)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle is one of the model: the wrapper means nothing outside its fit."""
        return copy.copy, (self.module,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.module, memo)


def unwrapped(model: nn.Module) -> nn.Module:
    """`model` without a trainer's wrapper."""
    return model.module if isinstance(model, Forwarding) else model
