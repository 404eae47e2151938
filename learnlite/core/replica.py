"""This rank's copy of the model. Alone, it has nobody to keep in step with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from .batches import leaves


class Replica:
    """What the loop asks of the model beyond a forward pass. The trainers swap in their own."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def run(self, fn: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        """`fn(model, batch)` on the user's own model."""
        return fn(self.model, batch)

    def describe_step(self) -> str:
        """A name for the coming backward pass that must be the same on all ranks."""
        return "a training step"

    def backward(self, loss: Tensor | None, exchange: bool, idle: bool, anyone_idle: bool) -> None:
        """Add the gradients of `loss`, unless this rank is `idle`; with `exchange`, average them over ranks."""
        if loss is not None and not idle:
            loss.backward()

    def share_buffers(self, statistics: bool) -> None:
        """Give all ranks the same buffers; BatchNorm's running ones only with `statistics`."""

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Run a batch that must leave no trace in the model's statistics."""
        yield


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
