"""This rank's copy of the model. Alone, it has nobody to keep in step with."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor, nn

from ..data.batches import leaves

Role = Literal["full", "weightless", "absent"]
"""What a rank's batch is to a step. A weightless one has no counted target; a stand-in or skipped one is absent."""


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

    def backward(self, loss: Tensor, role: Role, exchange: bool, anyone_idle: bool) -> None:
        """Add the gradients of `loss`; with `exchange`, average all so far over the ranks."""
        if role != "absent":
            add_gradients(loss, role, self.model.parameters())

    def share_buffers(self, statistics: bool) -> None:
        """Give all ranks the same buffers; BatchNorm's running ones only with `statistics`."""

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Run a batch that must leave no trace in the model's statistics."""
        yield


def add_gradients(loss: Tensor, role: Role, parameters: Iterable[Tensor]) -> None:
    """Backward runs in every role, to keep collectives inside it matched, but an idle batch's NaNs are not kept."""
    if role == "full":
        loss.backward()
        return
    kept = {p: p.grad for p in parameters}
    for p in kept:
        p.grad = None
    loss.backward()
    for p, grad in kept.items():
        # One process would give the parameters that a weightless batch reaches a gradient of zero.
        p.grad = p.grad.zero_() if grad is None and p.grad is not None and role == "weightless" else grad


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
