"""Walk, move, count and join nested batches."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..base.device import move
from .plan import checksum


def map_leaves(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Rebuild `tree` with `fn` applied to each leaf, and to the matching leaves of `others`."""
    if isinstance(tree, Tensor | PackedSequence):
        return fn(tree, *others)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key in tree:
            mapping[key] = map_leaves(fn, tree[key], *(other[key] for other in others))
        return mapping
    # A list of strings is one column of a batch, not a structure.
    if isinstance(tree, list | tuple) and not (tree and all(isinstance(part, str) for part in tree)):
        parts = [map_leaves(fn, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            values = (getattr(each, field.name) for each in (tree, *others))
            object.__setattr__(record, field.name, map_leaves(fn, *values))
        return record
    return fn(tree, *others)


def leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`, in order."""
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, tree)
    return found


def to_device(tree: Any, device: torch.device) -> Any:
    """Move a batch: its tensors, and whatever else has a `to` method."""

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return move(leaf, device)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move_leaf, tree)


def cpu_copy(tree: Any) -> Any:
    """A detached copy on the CPU, safe from whatever later reuses the originals."""
    return map_leaves(lambda x: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x, tree)


def spread(value: Any) -> Sequence[Any]:
    """A plain list or tuple as several arguments; anything else as one."""
    return value if type(value) in (list, tuple) else (value,)


def is_pair(batch: Any) -> bool:
    """Whether the batch has the form `(x, y)`."""
    return type(batch) in (list, tuple) and len(batch) == 2


def count_items(batch: Any, fetched: int = 0) -> int:
    """The items in a batch that was made from `fetched` indices (0 if unknown)."""
    target = batch[1] if is_pair(batch) else batch
    if isinstance(target, Tensor) and target.ndim:
        # A collate function may drop items, or put the batch on another axis.
        return fetched if fetched and fetched in target.shape else target.shape[0]
    return fetched or next((len(x) for x in leaves([target, batch]) if getattr(x, "ndim", 0)), 1)


def join_rows(batches: Sequence[Any], order: Tensor | None, items: int) -> Any:
    """Concatenate batches leaf by leaf, and put the leaves that have `items` rows in `order`.

    Columns that form no single tensor (strings, rows of unequal width) become lists.
    """

    def join(*column: Any) -> Any:
        first = column[0]
        if not isinstance(first, list | tuple) and not getattr(first, "ndim", 0):
            return None if first is None else list(column)
        if isinstance(first, Tensor) and all(part.shape[1:] == first.shape[1:] for part in column):
            rows: Any = torch.cat(column)
        else:
            rows = [row for part in column for row in part]
        if order is None or len(rows) != items:
            return rows
        return rows[order] if isinstance(rows, Tensor) else [rows[i] for i in order.tolist()]

    return map_leaves(join, *batches) if batches else None


def digest(tree: Any) -> int:
    """A fingerprint of the values in a batch."""
    total = 0
    for leaf in leaves(tree):
        if isinstance(leaf, torch.Tensor):
            flat = leaf.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            leaf = flat.view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray | str | int | float | list | tuple):
            total = zlib.crc32(checksum(leaf).to_bytes(4), total)
    return total
