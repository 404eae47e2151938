"""All ranks' rows on every rank, for losses that need the whole batch."""

import zlib
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...base.torch_private import unwatched
from ...base.world import World, current_world
from ...data.batches import cpu_copy, map_leaves, to_device
from ...data.rows import PerItem, Rows
from .trials import Batch

T = TypeVar("T")


def gather_batch(x: T) -> T:
    """Inside a model or loss: all ranks' rows of `x`, in batch order, with gradients. In one process, `x`.

    `x` is a tensor, or a tuple, list or dict of them. Ranks may hold different numbers of rows, or none.
    A loss computed from the result is the loss of the whole batch. Every rank must make the same calls.
    """
    world = current_world()
    if world is None:
        return x
    return map_leaves(lambda leaf: _gather_tensor(leaf, world) if isinstance(leaf, Tensor) else leaf, x)


def _gather_tensor(x: Tensor, world: World) -> Tensor:
    if x.ndim == 0:
        raise ValueError("gather_batch joins rows, but got a single number. To add those up, use learn.world.sum.")
    world.asked_by = "gather_batch"
    if world.alone or world.size == 1:
        return world.over_all_ranks(x)
    ranks = world.gather((0 if world.standing_in else len(x), tuple(x.shape[1:]), str(x.dtype)), "gather_batch")
    if len({rank[1:] for rank in ranks}) > 1:
        found = "; ".join(f"{dtype} {shape} on rank {rank}" for rank, (_, shape, dtype) in enumerate(ranks))
        raise ValueError(f"gather_batch needs rows of one shape and type, but got {found}. Pool or pad them first.")
    with unwatched():
        return _Gather.apply(x, world, [rank[0] for rank in ranks])


class _Gather(torch.autograd.Function):
    """Each rank's loss may depend on each rank's rows, so the gradients are summed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, world: World, sizes: list[int]) -> Tensor:
        ctx.world, ctx.sizes, ctx.shape, ctx.standing_in = world, sizes, x.shape, world.standing_in
        world.sums_gradients |= ctx.needs_input_grad[0]
        return _all_rows(x, 0, sizes, world)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = torch.zeros_like(gradient) if ctx.standing_in else gradient.clone()
        total = ctx.world.add(total.contiguous().view(-1)).view(gradient.shape)
        if ctx.standing_in:
            return total.new_zeros(ctx.shape), None, None
        return total.split(ctx.sizes)[ctx.world.rank], None, None


def _all_rows(own: Tensor, axis: int, sizes: Sequence[int], world: World) -> Tensor:
    """Each rank fills in its rows among zeros, and the bytes are summed: that takes any type, and uneven sizes."""
    whole = own.new_zeros([*own.shape[:axis], sum(sizes), *own.shape[axis + 1 :]])
    if sizes[world.rank]:
        whole.split(list(sizes), axis)[world.rank].copy_(own.detach())
    if whole.numel():
        world.add(whole.view(-1).view(torch.uint8))
    return whole


def gather_whole(batch: Batch, counts: bool, world: World, max_bytes: float) -> tuple[Batch, float] | None:
    """The batch that one process would have, and this rank's share of its items. All ranks call this together.

    None if the ranks' tensors do not fit together, or hold over `max_bytes`. Gradients reach this rank's own rows,
    divided by its share, as every rank's loss will be weighted by that.
    """
    rows = batch.rows()
    joinable = rows is not None and (rows.is_plain or batch.axes is not None)
    measures = _measure(rows) if rows is not None and joinable else (None, [], 0)
    ranks = world.gather((*measures, counts, batch.items), "the outputs for the loss")
    layouts, rows_by_rank, bytes_by_rank, counted, items_by_rank = zip(*ranks)
    if rows is None or None in layouts or len(set(layouts)) > 1 or sum(bytes_by_rank) > max_bytes:
        return None
    if not any(counted):  # the step is skipped, but still has a loss
        counted = (True,) * world.size
    items = sum(compress(items_by_rank, counted))
    share = batch.items / items if counted[world.rank] else 0.0
    columns = []
    for index, (own, axis) in enumerate(zip(rows.columns, rows.axes)):
        sizes = [sizes[index] if counts else 0 for sizes, counts in zip(rows_by_rank, counted)]
        columns.append(own if axis is None else _whole_column(own, axis, sizes, share, world))
    return Batch(rows.rebuild(columns), items, axes=batch.axes), share


def _measure(rows: Rows) -> tuple[int, list[int], int]:
    """A fingerprint of all but the numbers of rows, those numbers, and the bytes."""
    layout, size = [], 0
    for column, axis in zip(rows.columns, rows.axes):
        if isinstance(column, Tensor) and axis is not None:
            layout.append((axis, column.dtype, column.shape[:axis], column.shape[axis + 1 :]))
            size += column.nbytes
        else:
            layout.append((axis, type(column).__name__))  # type: ignore[arg-type]
    return zlib.crc32(repr(layout).encode()), rows.sizes, size


def _whole_column(own: Any, axis: int, sizes: list[int], share: float, world: World) -> Any:
    rank = world.rank
    if isinstance(own, Tensor):
        parts = list(_all_rows(own, axis, sizes, world).split(sizes, axis))
        parts[rank] = _unweighted(own, share).narrow(axis, 0, sizes[rank])
        return torch.cat(parts, axis)
    entries = own.entries if isinstance(own, PerItem) else own
    lists = [to_device(each, world.device) for each in world.gather(cpu_copy(entries), "the outputs for the loss")]
    lists[rank] = map_leaves(lambda leaf: _unweighted(leaf, share) if isinstance(leaf, Tensor) else leaf, entries)
    lists = [each for each, size in zip(lists, sizes) if size]
    if isinstance(own, PerItem):
        return PerItem(type(entries)(chain(*lists)))  # type: ignore[call-arg]
    return np.concatenate(lists, axis)


def _unweighted(own: Tensor, share: float) -> Tensor:
    """The same rows, whose gradient is divided by `share`."""
    if not (own.requires_grad and share):
        return own
    alias = own.view_as(own)
    alias.register_hook(lambda gradient: None if gradient is None else gradient / share)
    return alias
