"""Whole tensors in the host's memory, one copy for all its ranks."""

import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate

import torch
from torch import Tensor

from ..comm.same_host import anonymous_file
from ..comm.world import GroupWorld
from .tensors import ShardedTensor

MAPPED_FROM = 2**20
"""Bytes. Smaller tensors are private to each rank, and so stay resizable."""


def on_host(world: GroupWorld, layouts: Sequence[Tensor], values: Iterable[Tensor]) -> list[Tensor]:
    """Copies of `values`, which are equal on all ranks. A rank's later writes to its copies stay with it.

    `layouts` are meta tensors with the shapes and strides. All ranks call this together.
    """
    starts = [0, *accumulate(each.nbytes + -each.nbytes % 64 for each in layouts)]

    def views(memory: mmap.mmap) -> Iterator[Tensor]:
        for start, like in zip(starts, layouts):
            flat = torch.frombuffer(memory, dtype=like.dtype, count=max(1, like.numel()), offset=start)
            yield flat.as_strided(like.shape, like.stride())

    with ExitStack() as stack:
        file = own = stack.enter_context(anonymous_file())
        own.truncate(starts[-1] + 64)
        address = f"/proc/{os.getpid()}/fd/{own.fileno()}", os.fstat(own.fileno())[1:3]
        path, identity = world.gather(address, "whole weights")[world.neighbours[0]]
        with suppress(OSError):  # a rank that cannot see its neighbour's file, as from another container, fills its own
            if world.local_rank and os.stat(path)[1:3] == identity:
                file = stack.enter_context(open(path, "rb"))
        targets = views(mmap.mmap(own.fileno(), 0))
        for value, target in zip(values, targets):
            if file is own:
                target.copy_(value)
        world.barrier("whole weights")
        copies = views(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return [each if each.nbytes >= MAPPED_FROM else each.clone() for each in copies]


def gathered(world: GroupWorld, tensors: Sequence[ShardedTensor], layouts: Sequence[Tensor]) -> list[Tensor]:
    """`tensors` whole on the host. They pass through no GPU."""

    def whole(tensor: ShardedTensor) -> Tensor:
        exchange, shape = tensor.exchange, tensor.shape
        own = exchange.padded(tensor.local.cpu(), shape)
        parts = own.new_empty(exchange.size * own.numel())
        exchange.all_gather(parts, own, world)
        return parts[: shape.numel()].view(shape)

    return on_host(world, layouts, map(whole, tensors))


def layout_of(tensor: Tensor) -> Tensor:
    """A meta tensor like `tensor`."""
    if isinstance(tensor, ShardedTensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch.empty_like(tensor, device="meta", requires_grad=False)
