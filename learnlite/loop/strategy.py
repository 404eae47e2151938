"""How the model is placed, called and differentiated. This is the strategy of one process; trainers bring others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from ..base.sharded import Sharded
from ..base.torch_private import compiled, load_weights
from ..base.world import World
from ..scores.columns import listed_metrics

if TYPE_CHECKING:
    from ..learner import Learner
    from .managed import ManagedOptimizer

Role = Literal["full", "weightless", "absent"]
"""What a rank's batch is to a step. A weightless one has no counted target; a stand-in or skipped one is absent."""


class Mismatch(ValueError):
    """Saved state does not fit this learner. The message goes on from the name of the file."""


class Strategy:
    """`model` is the user's own, whatever `learn.model` is at the moment."""

    runs_whole_batches = True  # False if it splits this rank's batch further
    is_sharded = False  # each rank holds a part of the weights

    def __init__(self, learn: "Learner", world: World) -> None:
        self.learn, self.world, self.model = learn, world, learn.bare_model

    def modules(self) -> dict[str, nn.Module]:
        """The model, and the loss if it is a module."""
        parts = {"model": self.model, "loss_func": self.learn.loss_func}
        return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}

    def modules_to_place(self) -> list[nn.Module]:
        """The model, and the other modules that see a batch."""
        learn = self.learn
        # A pass copies those of torchmetrics.
        metrics = [each for each in listed_metrics(learn) if not hasattr(each, "compute")]
        others = [learn.compute_loss, *learn.data.transforms(train=True), *learn.data.transforms(train=False), *metrics]
        owners = [getattr(part, "__self__", part) for part in (*self.modules().values(), *others)]
        return [owner for owner in owners if isinstance(owner, nn.Module)]

    def place(self) -> None:
        """Move those, and the optimizers' state, to this rank's device."""
        for module in self.modules_to_place():
            module.to(self.world.device)
        self.learn.optimizers.place()

    def working(self) -> AbstractContextManager[object]:
        """Held around a run's events, inside the callbacks' `around`."""
        options = self.learn.compile_options
        return nullcontext() if options is None else compiled(self.model, options)

    def for_one_rank(self) -> "Strategy":
        """The strategy of a `local=True` pass during this one's run."""
        return Strategy(self.learn, World(self.world.device))

    def wrap(self) -> None:
        """At train start, make `learn.model` the wrapper, if this strategy has one."""

    def unwrap(self) -> None:
        """At train end, give the learner its own model back."""
        self.learn.model = self.model

    def current_model(self) -> nn.Module:
        """`learn.model` without this strategy's wrapper. A callback may have assigned another model than `model`."""
        return self.learn.model

    def call(self, fn: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        """`fn(model, batch)` on the unwrapped model."""
        return fn(self.current_model(), batch)

    def forward_pass(self) -> AbstractContextManager[object]:
        """Held while the loop itself runs the model or the loss."""
        return nullcontext()

    def prepare_step(self) -> str:
        """Follow any change of the trainable layers, and name the coming backward pass alike on all ranks."""
        return "a training step"

    def may_skip_meeting(self) -> bool:
        """Whether the hosts need not meet before this backward pass, if the loss gives them no reason to."""
        return False

    def name_meeting(self, event: str) -> str:
        """What a rank waits for when the ranks agree on flags. It must be the same on all."""
        return event

    def backward(self, loss: Tensor, role: Role, exchange: bool, anyone_idle: bool) -> None:
        """Add the gradients of `loss`; with `exchange`, average all so far over the ranks."""
        if role != "absent":
            add_gradients(loss, role, self.model.parameters())

    def clip_gradients(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Scale the gradients down to `max_norm`, and return the norm that they had."""
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def update(self, optimizer: "ManagedOptimizer", closure: Callable[[], object] | None) -> None:
        """Step the optimizer."""
        optimizer.step(closure)

    def leave_training(self) -> None:
        """After a training pass, or for a pause in one: make all ranks' state whole and equal."""
        self.share_buffers(statistics=True)

    def bind_optimizers(self) -> None:
        """Called before a fit, once the optimizers exist and have its rates."""

    def check_replicas(self) -> None:
        """Raise if the ranks' weights have drifted apart."""

    def share_buffers(self, statistics: bool) -> None:
        """Give all ranks the same buffers; BatchNorm's running ones only with `statistics`."""

    def uneven_step(self) -> AbstractContextManager[None]:
        """Run a step in which some rank has a stand-in batch, which must leave no trace in the model."""
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """The whole weights of each module, under plain keys. The tensors are the live ones, not copies."""
        return {
            name: {plain_key(key): value for key, value in module.state_dict().items()}
            for name, module in self.modules().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Nothing changes unless all weights fit."""
        matched = [(module, _matched(module, state[name])) for name, module in self.modules().items() if name in state]
        for module, weights in matched:
            load_weights(module, weights)

    def made_whole(self, content: dict[str, Any]) -> dict[str, Any]:
        """State with no sharded tensors in it. If there are any, all ranks call this together."""
        return content

    @staticmethod
    def joined(pieces: Sequence[Tensor], shape: torch.Size) -> Tensor:
        """A tensor of a sharded checkpoint, from the rows that each rank wrote."""
        return torch.cat(list(pieces)).view(shape)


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
        if role == "weightless" and grad is None and p.grad is not None:
            p.grad.zero_()  # as one process would give the parameters that such a batch reaches
        else:
            p.grad = grad


def plain_key(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _matched(module: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` under the module's own keys, whatever wrappers either had."""
    own = module.state_dict()
    keys = {plain_key(key): key for key in own}
    saved = {plain_key(str(key)): value for key, value in saved.items()}
    if saved.keys() != keys.keys() and all(key.startswith("module.") for key in saved):
        saved = {key.removeprefix("module."): value for key, value in saved.items()}
    sized = [key for key in keys if key in saved and _has_fixed_shape(own[keys[key]])]
    problems = {
        "missing": [key for key in keys if key not in saved],
        "unexpected": [key for key in saved if key not in keys],
        "of another shape": [key for key in sized if own[keys[key]].shape != getattr(saved[key], "shape", None)],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {first_few(names)}" for kind, names in problems.items() if names)
        raise Mismatch(f"does not fit this {type(module).__name__}. Keys {listed}")
    for key in keys:
        own[keys[key]] = saved[key]  # in the module's own dict, which carries its layers' versions
    return own


def _has_fixed_shape(value: object) -> bool:
    return type(value) is Tensor or isinstance(value, Sharded)


def first_few(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:12], "…"])
