"""The figures of an `Interpretation`. Names and items are shown as plain text, whatever they hold."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from ..history.axes import NotebookFigure

SMALLEST_IMAGE = 8
"""Pixels a side. A smaller array is taken for a few numbers."""


def confusion_figure(matrix: np.ndarray, names: Sequence[str], title: str) -> Figure:
    """A heat map, with the number in each cell that is not zero."""
    labels = [_cut(name, 24) for name in names]
    texts = {cell: f"{x:.0%}" if matrix.dtype.kind == "f" else str(x) for cell, x in np.ndenumerate(matrix) if x}
    cell = max(0.3, 0.08 * max(map(len, texts.values()), default=0))
    side = min(30, max(3, cell * len(names))) + 0.8 + 0.07 * max(map(len, labels))
    figure = NotebookFigure(figsize=(side, side), layout="constrained")
    ax = figure.subplots()
    shades = np.sqrt(matrix / (matrix.max() or 1))  # so that mistakes show beside a strong diagonal
    ax.imshow(shades, cmap="Blues", vmin=0, vmax=1)
    for (row, column), text in texts.items():
        color = "white" if shades[row, column] > 0.6 else "black"
        ax.text(column, row, text, ha="center", va="center", color=color, fontsize=8)
    ax.set_xticks(range(len(names)), labels, rotation=90 * (max(map(len, labels)) > 3), parse_math=False, fontsize=9)
    ax.set_yticks(range(len(names)), labels, parse_math=False, fontsize=9)
    ax.set(xlabel="predicted", ylabel="actual", title=title)
    return figure


def items_figure(items: Sequence[Any], captions: Sequence[Sequence[str]], title: str) -> Figure:
    """A grid of images, or if they are no images a list of texts."""
    images = [image for item in items if (image := _as_image(item)) is not None]
    if len(images) == len(items):
        columns = math.ceil(math.sqrt(len(items)))
        rows = math.ceil(len(items) / columns)
        figure = NotebookFigure(figsize=(max(4, 2.3 * columns), 2.6 * rows + 0.4), layout="constrained")
        for index, (image, caption) in enumerate(zip(images, captions)):
            ax = figure.add_subplot(rows, columns, index + 1)
            ax.imshow(image, cmap="gray")
            ax.set_title("\n".join(_cut(line, 32) for line in caption), parse_math=False, fontsize=9)
            ax.set_axis_off()
    else:
        figure = NotebookFigure(figsize=(10, 0.8 * len(items) + 0.5), layout="constrained")
        for index, (item, caption) in enumerate(zip(items, captions)):
            ax = figure.add_subplot(len(items), 1, index + 1)
            style: dict[str, Any] = {"va": "top", "parse_math": False, "fontsize": 9, "in_layout": False}
            ax.text(0, 1, "\n".join(_cut(line, 32) for line in caption), **style)
            ax.text(
                0.25, 1, textwrap.fill(_as_text(item), 88, max_lines=4, placeholder=" …"), family="monospace", **style
            )
            ax.set_axis_off()
    figure.suptitle(title, fontsize="medium")
    return figure


def _as_image(item: Any) -> np.ndarray | None:
    """With its channels last, and scaled to the range from 0 to 1, which undoes most of any normalisation."""
    if isinstance(item, Mapping):
        return next((image for value in item.values() if (image := _as_image(value)) is not None), None)
    if isinstance(item, torch.Tensor):
        item = item.detach().cpu().float().numpy()
    if not hasattr(item, "__array_interface__") or np.asarray(item).dtype.kind not in "biuf":  # PIL's images have it
        return None
    image = np.nan_to_num(np.atleast_3d(np.asarray(item, np.float32)), posinf=0, neginf=0)
    if image.shape[0] <= 4:
        image = np.moveaxis(image, 0, -1)
    if image.ndim > 3 or min(image.shape[:2]) < SMALLEST_IMAGE or image.shape[2] > 4:
        return None
    image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
    return (image - image.min()) / (np.ptp(image) or 1)


def _as_text(item: Any) -> str:
    if isinstance(item, Mapping):
        texts = [value for value in item.values() if isinstance(value, str)]
        return " | ".join(texts or [f"{key}: {_as_text(value)}" for key, value in item.items()])
    if isinstance(item, torch.Tensor):
        return " ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in item.flatten()[:200].tolist())
    return str(item)


def _cut(text: str, width: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else line[: width - 1] + "…"
