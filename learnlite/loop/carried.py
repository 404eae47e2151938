"""State that a model carries from batch to batch outside its parameters and buffers."""

from typing import Any

from torch import Tensor, nn

from ..base.torch_private import BatchNorm
from ..data.batches import leaves


def may_carry_state(model: nn.Module) -> bool:
    """Whether the model has a `reset` or a recurrent layer, and so may go on from one batch to the next."""
    return hasattr(model, "reset") or any(isinstance(m, nn.RNNBase | nn.RNNCellBase) for m in model.modules())


def must_keep_every_row(model: nn.Module) -> bool:
    """Whether a rank should rather have a batch of one item than take over rows whose state is on another rank."""
    return hasattr(model, "reset") and not any(isinstance(m, BatchNorm) for m in model.modules())


def carried_state(model: nn.Module) -> dict[tuple[str, str], Any]:
    """Tensors that modules hold as plain attributes, as a recurrent model holds its hidden state."""
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor | list | tuple)
        and (parts := leaves(value))
        and all(type(part) is Tensor for part in parts)
    }


def set_carried_state(model: nn.Module, state: dict[tuple[str, str], Any]) -> None:
    """Put back what `carried_state` returned."""
    for (path, name), value in state.items():
        setattr(model.get_submodule(path), name, value)


def reset_carried_state(model: nn.Module) -> None:
    """Call the model's `reset`, if it has one."""
    if callable(reset := getattr(model, "reset", None)):
        reset()
