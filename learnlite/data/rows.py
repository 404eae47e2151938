"""Cut the items out of a nested batch, and join batches, where its shape shows how."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batches import leaves, map_leaves

SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class PerItem:
    """A list with an entry per item, kept from being walked as a structure."""

    def __init__(self, entries: Sequence[Any]) -> None:
        self.entries = entries


@dataclass
class Rows:
    """A batch of `count` rows. Each of its `columns` has them along its axis, or with None is the same for all."""

    skeleton: Any
    columns: list[Any]
    axes: list[int | None]
    count: int

    def rebuild(self, columns: Sequence[Any]) -> Any:
        """A batch of the same structure from other columns."""
        new = iter(columns)

        def fill(_: Any) -> Any:
            column = next(new)
            return column.entries if isinstance(column, PerItem) else column

        return map_leaves(fill, self.skeleton)

    def take(self, index: Sequence[int]) -> Any:
        """A batch of copies of the rows at `index`."""
        return self.rebuild([_take(column, axis, list(index)) for column, axis in zip(self.columns, self.axes)])

    @property
    def sizes(self) -> list[int]:
        """How many rows each column has."""
        return [0 if axis is None else (_shape(each) or ())[axis] for each, axis in zip(self.columns, self.axes)]

    @property
    def is_even(self) -> bool:
        """Whether one index picks the same item from every column."""
        return all(axis is None or size == self.count for axis, size in zip(self.axes, self.sizes))

    @property
    def is_ambiguous(self) -> bool:
        """Whether a column has two axes as long as the batch, as sequences may that have their time first."""
        return any((_shape(each) or ()).count(self.count) > 1 for each in self.columns)

    @property
    def is_plain(self) -> bool:
        """Whether every tensor has rows, so that nothing is left of which it is unclear whom it belongs to."""
        return all(axis is not None or isinstance(each, SCALARS) for each, axis in zip(self.columns, self.axes))


def find_rows(batch: Any, items: int, axes: list[int | None] | None = None) -> Rows | None:
    """The rows of a batch of `items`, along `axes` if those are known. None if its shapes do not show them."""
    skeleton = _mark_lists(batch, items)
    columns = leaves(skeleton)
    shapes = [_shape(column) for column in columns]
    if any(shape is None and not isinstance(each, SCALARS) for each, shape in zip(columns, shapes)):
        return None
    fits = axes is not None and len(axes) == len(columns)
    if (
        axes is None
        or not fits
        or any(axis is not None and axis >= len(shape or ()) for axis, shape in zip(axes, shapes))
    ):
        axes = _likely_axes([shape or () for shape in shapes], items)
    sizes = [shape[axis] for shape, axis in zip(shapes, axes) if shape and axis is not None]
    return Rows(skeleton, columns, axes, sizes[0]) if sizes and sizes[0] else None


def axes_between(whole: Any, part: Any, items: int, by_shape_alone: bool = False) -> list[int | None] | None:
    """The axis along which each column of `whole`, a batch of `items`, has its rows, as a `part` of it shows.

    Raises ValueError if a column depends on the items but has no rows, or has them along two axes.
    """
    rows = find_rows(whole, items)
    if (
        rows is None
        or any(isinstance(each, PerItem) for each in rows.columns)
        or len(leaves(part)) != len(rows.columns)
    ):
        return None
    axes: list[int | None] = []
    for own, other in zip(rows.columns, leaves(part)):
        differing = [axis for axis, (a, b) in enumerate(zip(_shape(own) or (), _shape(other) or ())) if a != b]
        # Padding may be shorter in the part too, so an axis with a row per item comes first.
        likely = [axis for axis in differing if (_shape(own) or ())[axis] == items] or differing[:1]
        reduced = isinstance(own, Tensor) and not (differing or by_shape_alone or torch.equal(own, other))
        if len(likely) > 1 or reduced:
            raise ValueError("A column has no one axis of rows.")
        axes.append(likely[0] if likely else None)
    return axes


def _likely_axes(shapes: list[tuple[int, ...]], items: int) -> list[int | None]:
    """An axis of `items` in all tensors; else the first, if all agree on its length, as for the nodes of graphs."""
    present = [shape for shape in shapes if shape]
    if all(items in shape for shape in present):
        return [shape.index(items) if shape else None for shape in shapes]
    length = present[0][0] if len({shape[0] for shape in present}) == 1 else items
    return [0 if shape[:1] == (length,) else None for shape in shapes]


def join(batches: Sequence[Rows]) -> Rows:
    """The rows of all `batches` in one. Shorter sequences are filled up with their last value."""
    first = batches[0]
    columns = [_join(parts, axis) for axis, *parts in zip(first.axes, *(each.columns for each in batches), strict=True)]
    return Rows(first.skeleton, columns, first.axes, sum(each.count for each in batches))


def map_columns(fn: Callable[[Any], Any], rows: Rows) -> Rows:
    """`rows` with `fn` applied to each column, and to each list of entries."""
    columns = [PerItem(fn(each.entries)) if isinstance(each, PerItem) else fn(each) for each in rows.columns]
    return Rows(map_leaves(lambda _: None, rows.skeleton), columns, rows.axes, rows.count)


def _mark_lists(tree: Any, items: int, outermost: bool = True) -> Any:
    """`tree`, with each list that has an entry per item wrapped. A call's arguments, or a pair, are no such list."""
    if type(tree) in (list, tuple):
        shapes = [_shape(leaf) for leaf in leaves(tree)]
        columns = all(shape and shape[0] == items for shape in shapes) and not all(isinstance(x, str) for x in tree)
        alike = len({(type(part), getattr(part, "ndim", 0)) for part in tree}) == 1
        if len(tree) == items and alike and not outermost and not columns:
            return PerItem(tree)
        return type(tree)(_mark_lists(part, items, False) for part in tree)
    if type(tree) is dict or (isinstance(tree, Mapping) and any(type(part) is list for part in tree.values())):
        return {key: _mark_lists(part, items, False) for key, part in tree.items()}
    return tree


def _shape(column: Any) -> tuple[int, ...] | None:
    if isinstance(column, PerItem):
        return (len(column.entries),)
    if isinstance(column, np.ndarray) or (isinstance(column, Tensor) and column.layout == torch.strided):
        return tuple(column.shape)
    return None


def _take(column: Any, axis: int | None, index: list[int]) -> Any:
    if axis is None:
        return column
    if isinstance(column, PerItem):
        return PerItem(type(column.entries)(column.entries[i] for i in index))  # type: ignore[call-arg]
    if isinstance(column, np.ndarray):
        return column.take(index, axis)
    rows = column.detach().index_select(axis, torch.tensor(index, device=column.device))
    return rows.requires_grad_().clone() if column.requires_grad else rows


def _join(parts: Sequence[Any], axis: int | None) -> Any:
    if axis is None:
        return parts[0]
    if isinstance(parts[0], PerItem):
        return PerItem(type(parts[0].entries)(entry for part in parts for entry in part.entries))  # type: ignore[call-arg]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, axis)
    longest = [max(sizes) for sizes in zip(*(part.shape for part in parts))]
    return torch.cat([_padded(part, longest, axis) for part in parts], axis)


def _padded(tensor: Tensor, shape: Sequence[int], except_axis: int) -> Tensor:
    for axis, size in enumerate(shape):
        if axis != except_axis and tensor.shape[axis] < size:
            tensor = tensor.index_select(
                axis, torch.arange(size, device=tensor.device).clamp(max=tensor.shape[axis] - 1)
            )
    return tensor
