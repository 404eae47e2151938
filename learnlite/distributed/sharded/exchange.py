"""Gathers and gradient sums that any rank may ask for at any time.

FSDP expects all ranks to run the same layers in the same order, and hangs if they do not. Here a rank names what it
needs, and the others serve it from wherever they wait next. So one rank may skip a layer, rehearse a loss, or call
the model from a callback.
"""

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...base.device import synchronize
from ...base.swapping import swapped
from ...base.torch_private import outside_modes
from ...loop.strategy import Role
from ..comm.messages import as_bytes
from ..comm.transport import Payload
from ..comm.world import GroupWorld


class Request(NamedTuple):
    """The values or gradients of some parameters, or the average of new gradients for them."""

    kind: Literal["weights", "gradients", "average"]
    bits: int  # which of `Exchange.parameters`


class Exchange:
    """Each rank holds consecutive rows of every tensor, as `torch.chunk` cuts them; the last ranks may hold none."""

    def __init__(self, world: GroupWorld) -> None:
        self.world, self.rank, self.size = world, world.rank, world.size  # a rehearsal changes the world's size
        self.parameters: list[Any] = []  # each a `ShardedParameter`
        self.role: Role = "full"  # of this rank's batch
        self.used: set[int] = set()  # the parameters that it has reached in this backward pass
        self.in_model = False
        self.all_here = False  # every rank is known to be at this point, so none can ask for anything
        self.closed = False
        self.earlier_error = sys.exception()  # the run may have been started by its handler
        self.drop_copies: Callable[[], None] = lambda: None  # of weights that are about to change

    def rows(self, shape: Sequence[int], rank: int | None = None) -> slice:
        """Those that a rank holds of a tensor. A single number counts as one row."""
        total = shape[0] if shape else 1
        each, rank = -(-total // self.size), self.rank if rank is None else rank
        return slice(min(total, rank * each), min(total, (rank + 1) * each))

    def own_rows(self, whole: Tensor) -> Tensor:
        """This rank's part, as a view."""
        return torch.atleast_1d(whole)[self.rows(whole.shape)]

    def require_open(self) -> None:
        """Refuse a tensor that has outlived its run."""
        if self.closed:
            raise RuntimeError(
                "This tensor was sharded in a fit that has ended. To keep a whole one, take its .cpu() during the fit."
            )

    def ask(self, request: Request, take_part: Callable[[], object]) -> None:
        """Have the others join a collective, and join those that they have asked for meanwhile."""
        with outside_modes(), swapped(self.world, "alone", False):
            for each in self._requests({request}):
                if each == request:
                    take_part()
                else:
                    self._serve(each)

    def serve_others(self) -> None:
        """Until all ranks wait for something else. The world calls this before each of its own exchanges."""
        with outside_modes():
            while requests := self._requests(set()):
                for request in requests:
                    self._serve(request)

    @contextmanager
    def together(self, what: str) -> Iterator[None]:
        """Wait for all ranks before a change of weights or gradients, so that none is served a mix of old and new."""
        # After an error, each rank alone puts back what a block or a callback had swapped, such as averaged weights.
        failing = self.world.failure or sys.exception() is not self.earlier_error
        if not self.all_here:
            if not failing:
                self.world.barrier(what)
            self.drop_copies()
        with swapped(self, "all_here", True):
            yield

    def whole(self, local: Tensor, shape: torch.Size, request: Request | None) -> Tensor:
        """A tensor from each rank's `local` rows. Without a `request` that names it, all ranks must call this."""
        self.require_open()
        with outside_modes():
            own = self.padded(local, shape).to(self.world.device)
            parts = own.new_empty(self.size * len(own), *own.shape[1:])
            if request:
                self.ask(request, lambda: self.all_gather(parts, own))
            else:
                self.world.barrier(f"the other parts of a sharded tensor of shape {tuple(shape)}")
                self.all_gather(parts, own)
            return parts.view(-1)[: shape.numel()].view(shape).to(local.device).detach()

    def average(self, index: int, gradient: Tensor) -> None:
        """Add this rank's share to one parameter's gradient."""
        request, parts = Request("average", 1 << index), torch.atleast_1d(gradient)
        rows = self.size * self.rows(gradient.shape, 0).stop
        parts = torch.cat([parts, parts.new_zeros(rows - len(parts), *parts.shape[1:])])
        if self.role != "absent":
            self.used.add(index)
        self.ask(request, lambda: self._add_average(request, parts if self.role == "full" else None))

    def padded(self, local: Tensor, shape: torch.Size) -> Tensor:
        """`local` with as many rows as the first rank has."""
        missing = self.rows(shape, 0).stop - len(local)
        return torch.cat([local, local.new_zeros(missing, *local.shape[1:])]) if missing else local

    def all_gather(self, parts: Tensor, own: Tensor, world: GroupWorld | None = None) -> None:
        """Fill `parts` with each rank's `own` in turn."""
        world = world or self.world
        if world.link and not own.is_cpu:
            dist.all_gather_single(parts.view(-1), own.reshape(-1), world.device_group)
            return
        on_host = parts if parts.is_cpu else torch.empty_like(parts, device="cpu")
        world.transport.all_gather(as_bytes(on_host).view(self.size, -1), as_bytes(own.cpu()))
        parts.copy_(on_host)

    def reduce_scatter(self, own: Tensor, parts: Tensor) -> None:
        """Fill `own` with the ranks' average of this rank's piece of `parts`."""
        if self.world.link:
            dist.reduce_scatter_single(own, parts.view(-1), dist.ReduceOp.AVG, self.world.device_group)
            return
        on_host = own if own.is_cpu else torch.empty_like(own, device="cpu")
        self.world.transport.reduce_scatter(on_host, parts.cpu().view(self.size, -1), 1 / self.size)
        own.copy_(on_host)

    def _requests(self, own: set[Request]) -> list[Request]:
        world = self.world
        if world.failure:
            world.barrier("sharded weights")  # which raises
        if own:
            world.waiting_for = "sharded weights or gradients"
        payload = world.transport.reduce("requests", _pack({tuple(each) for each in own}), _unite)
        return [Request(*each) for each in pickle.loads(payload)]

    @torch.no_grad()
    def _serve(self, request: Request) -> None:
        # FSDP may have left a side stream current, on which no other work must race with this.
        synchronize(self.world.device)
        if request.kind == "average":
            self._add_average(request, None)
        else:
            tensors = [p if request.kind == "weights" else p.grad for p in self._named(request)]
            own = torch.cat([as_bytes(self.padded(t.local, t.shape)) for t in tensors]).view(tensors[0].dtype)
            self.all_gather(own.new_empty(self.size * len(own)), own)
        synchronize(self.world.device)

    def _add_average(self, request: Request, parts: Tensor | None) -> None:
        parameters = self._named(request)
        shapes = [(self.rows(p.shape, 0).stop, *p.shape[1:]) for p in parameters]
        sizes = [torch.Size(shape).numel() for shape in shapes]
        own = parameters[0].local.new_empty(sum(sizes))
        self.reduce_scatter(own, own.new_zeros(self.size * len(own)) if parts is None else parts)
        for p, shape, gradient in zip(parameters, shapes, own.split(sizes)):
            p.add_gradient(gradient.view(shape)[: len(p.local)])

    def _named(self, request: Request) -> list[Any]:
        return [p for index, p in enumerate(self.parameters) if request.bits >> index & 1]


def _pack(requests: set[Any]) -> bytes:
    return pickle.dumps(sorted(requests))


def _unite(payloads: Sequence[Payload]) -> Payload:
    if payloads.count(payloads[0]) == len(payloads):
        return payloads[0]
    return _pack({each for payload in payloads for each in pickle.loads(payload)})
