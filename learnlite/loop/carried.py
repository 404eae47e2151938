"""State that a model carries from batch to batch outside its parameters and buffers."""

from typing import Any

from torch import Tensor, nn

from ..data.batches import leaves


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
