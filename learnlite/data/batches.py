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


def map_leaves(fn: Callable[..., Any], tree: Any, *others: Any, whole: Callable[..., bool] | None = None) -> Any:
    """Rebuild `tree` with `fn` applied to each leaf, and to the matching leaves of `others`.

    A list or tuple is a leaf too if `whole` says so of it and its matches.
    """
    if isinstance(tree, Tensor | PackedSequence) or (whole and isinstance(tree, list | tuple) and whole(tree, *others)):
        return fn(tree, *others)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key in tree:
            mapping[key] = map_leaves(fn, tree[key], *(other[key] for other in others), whole=whole)
        return mapping
    # A list of strings is one column of a batch, not a structure.
    if isinstance(tree, list | tuple) and not (tree and all(isinstance(part, str) for part in tree)):
        parts = [map_leaves(fn, *group, whole=whole) for group in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            values = (getattr(each, field.name) for each in (tree, *others))
            object.__setattr__(record, field.name, map_leaves(fn, *values, whole=whole))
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
    if not fetched and is_pair(batch) and type(target) in (list, tuple) and target:
        inputs = batch[0]
        if (
            _has_rows(inputs)
            and len(inputs) == len(target)
            and has_entry_per_item([target], [len(target)], outermost=True)
        ):
            return len(target)
    return fetched or next((len(x) for x in leaves([target, batch]) if getattr(x, "ndim", 0)), 1)


def has_entry_per_item(lists: Sequence[Any], counts: Sequence[int], outermost: bool) -> bool:
    """Whether `lists`, one from each batch of `counts` items, hold items, as a detector's do, and not columns."""
    lengths = [len(each) for each in lists]
    if len(set(lengths)) > 1:
        return True
    if lengths != list(counts) or hasattr(lists[0], "_fields"):
        return False
    # All batches have as many items as there are entries, so only the entries can tell.
    entries = [entry for each in lists for entry in each if entry is not None]
    if len({(type(entry), getattr(entry, "ndim", None)) for entry in entries}) != 1:
        return False
    if outermost and isinstance(entries[0], Mapping):
        return True
    if isinstance(entries[0], Tensor) and _is_column_and_extras(lists):
        return False
    found = [leaf for leaf in leaves(entries) if leaf is not None]
    return not found or not all(_has_rows(leaf) and len(leaf) == counts[0] for leaf in found)


def _is_column_and_extras(lists: Sequence[Any]) -> bool:
    """Whether each place has one shape in all batches, and one of them a row per item, as in `(logits, codebook)`."""
    shapes, *others = ([getattr(entry, "shape", ()) for entry in each] for each in lists)
    if not others or any(each != shapes for each in others):
        return False
    unlike = isinstance(lists[0], tuple) or len({shape[1:] for shape in shapes}) > 1
    return unlike and any(shape[:1] == (len(shapes),) for shape in shapes)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0


def join_rows(batches: Sequence[Any], order: Tensor | None, counts: Sequence[int]) -> Any:
    """Concatenate batches of `counts` items leaf by leaf, and put the leaves that have a row per item in `order`.

    Columns that form no single tensor (strings, rows of unequal width, an entry per item) become lists.
    """
    items = sum(counts)

    def per_item(*lists: Any) -> bool:
        return has_entry_per_item(lists, counts, outermost=lists[0] is batches[0])

    def join(*column: Any) -> Any:
        first = column[0]
        if not _has_rows(first):
            return None if first is None else list(column)
        if isinstance(first, Tensor) and all(part.shape[1:] == first.shape[1:] for part in column):
            rows: Any = torch.cat(column)
        else:
            rows = [row for part in column for row in part]
        if order is None or len(rows) != items:
            return rows
        return rows[order] if isinstance(rows, Tensor) else [rows[i] for i in order.tolist()]

    return map_leaves(join, *batches, whole=per_item) if batches else None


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
