"""The host's memory: one copy of whole tensors for all its ranks, and no more than CPU ranks need."""

import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate, compress

import torch
from torch import Tensor

from ...base.memory import release_freed_memory
from ...base.torch_private import is_shared
from ..comm.same_host import anonymous_file
from ..comm.world import GroupWorld
from .tensors import ShardedTensor

MAPPED_FROM = 2**20
"""Bytes. Smaller tensors are private to each rank, and so stay resizable."""
TRIM_FROM = 2**28
"""Bytes. A smaller model's memory is not worth the page faults of giving it back more often."""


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


def move_to_host(world: GroupWorld, tensors: Sequence[Tensor]) -> None:
    """Replace each rank's own copy with the host's. One that is mapped from a file, as by `nprocs`, is that already."""
    own = world.any_of([each.untyped_storage().resizable() for each in tensors], "the start of sharding")
    tensors = list(compress(tensors, own))
    for tensor, copy in zip(tensors, on_host(world, list(map(layout_of, tensors)), (x.detach() for x in tensors))):
        tensor.grad, tensor.data = None, copy
    release_freed_memory()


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


class Buffers:
    """Memory for FSDP's messages. torch caches a GPU's, but a CPU rank would fault in each page anew."""

    def __init__(self, weights: int) -> None:
        self.kept: list[Tensor] = []
        self.trim_every, self.passed = max(weights, TRIM_FROM), 0  # bytes

    def take(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A flat tensor, which is free again once nothing refers to it."""
        if device.type != "cpu":
            return torch.empty(*size, dtype=dtype, device=device)
        nbytes = size[0] * dtype.itemsize
        self.passed += nbytes
        if self.passed > self.trim_every:
            self.passed = 0
            release_freed_memory()
        self.kept = [each for each in self.kept if len(each) >= nbytes or is_shared(each)]
        buffer = next((each for each in self.kept if not is_shared(each)), None)
        if buffer is None:
            with torch.inference_mode(False):
                self.kept.append(buffer := torch.empty(nbytes, dtype=torch.uint8, device=device))
        return buffer.detach()[:nbytes].view(dtype)
