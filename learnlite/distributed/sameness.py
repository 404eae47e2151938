"""Start all ranks from rank 0's state, and check that they stay with it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..base.torch_private import persistent_buffers
from ..data.batches import cpu_copy, leaves
from .comm.messages import as_bytes
from .comm.world import GroupWorld

if TYPE_CHECKING:
    from ..learner import Learner


def named_weights(learn: "Learner") -> dict[str, Tensor]:
    """The model's parameters, and any others that an optimizer holds."""
    named: dict[str, Tensor] = dict(learn.bare_model.named_parameters())
    known = set(named.values())
    others = [p for p in learn.optimizers.parameters() if p not in known]
    return {**named, **{f"parameter {i} outside the model": p for i, p in enumerate(others)}}


def start_equal(learn: "Learner", world: GroupWorld, buffers: bool) -> None:
    """Give every rank rank 0's seed, weights and, with `buffers`, buffers. Only what differs is sent."""
    named = named_weights(learn)
    if lazy := [name for name, p in named.items() if torch.nn.parameter.is_lazy(p)]:
        raise ValueError(f"{lazy[0]} has no shape yet. Run one batch through the model before to_distributed.")
    if buffers:
        for path, module in learn.bare_model.named_modules():
            named.update({f"buffer {i} of {path or 'the model'}": b for i, b in enumerate(persistent_buffers(module))})
    shapes = {name: f"{t.dtype} {tuple(t.shape)}" for name, t in named.items()}
    world.require_same(shapes, "Every rank must build the same model.")
    learn.seed, learn.epochs_seen = world.broadcast((learn.seed, learn.epochs_seen))
    for name in _differing(world, named):
        world.share([named[name]])


def start_optimizers_equal(learn: "Learner", world: GroupWorld) -> None:
    """Give every rank rank 0's optimizer settings and state, if any differ."""
    for optimizer in learn.optimizers:
        state = optimizer.opt.state_dict(), optimizer.wrapped_states()
        parts = leaves(state)
        summary = (
            _fingerprints([x for x in parts if isinstance(x, Tensor)]),
            [repr(x) for x in parts if not isinstance(x, Tensor)],
        )
        if any(other != summary for other in world.gather(summary, "the optimizer's state")):
            optimizer.load(*world.broadcast(cpu_copy(state) if world.rank == 0 else state))
            optimizer.place()


def check_drift(learn: "Learner", world: GroupWorld) -> None:
    """Raise if a parameter differs between ranks by more than rounding; smaller differences are evened out."""
    named = named_weights(learn)
    for name in _differing(world, named):
        own, first = named[name].detach(), named[name].detach().clone()
        world.share([first])
        rounding = 16 * torch.finfo(own.dtype).eps if own.is_floating_point() or own.is_complex() else 0
        close = torch.allclose(
            own, first, rtol=rounding, atol=rounding * float(first.abs().nan_to_num().max()), equal_nan=True
        )
        if drifted := [rank for rank, same in enumerate(world.gather(close)) if not same]:
            raise RuntimeError(
                f"The replicas have drifted: {name} on rank(s) {drifted} differs from rank 0's. "
                "Whatever changes weights, gradients or learning rates must do the same on every rank."
            )
        own.copy_(first)


def _differing(world: GroupWorld, named: dict[str, Tensor]) -> list[str]:
    if world.size == 1:
        return []
    ranks = world.gather(_fingerprints(list(named.values())), "the comparison of weights")
    return [name for name, *prints in zip(named, *ranks) if len(set(prints)) > 1]


def _fingerprints(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """Integer sums of the bits of each tensor's halves, which no rounding blurs."""
    prints = []
    for tensor in tensors:
        bits = as_bytes(tensor.to_dense()).view(torch.int32 if tensor.itemsize >= 4 else torch.int8)
        sums = [half.sum(dtype=torch.int32) for half in bits.tensor_split(2)]
        # Sums wrap around, which would hide an even number of flipped signs.
        sums.append((bits[:: len(bits) // 4096 | 1] >> 16).sum(dtype=torch.int32))
        prints.append(tuple(torch.stack(sums).tolist()))
    return prints
