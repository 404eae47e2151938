"""Figures, axes and legends. They need no display, and leave pyplot's state alone."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import EngFormatter, MaxNLocator


class NotebookFigure(Figure):
    """An ordinary figure that a notebook can show without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(count: int, ax: Axes | Sequence[Axes] | None = None, fig: Figure | None = None) -> tuple[Any, list[Axes]]:
    """The given axes and their figure, or `count` new ones, in `fig` or in a new figure."""
    if ax is not None:
        axes = [ax] if isinstance(ax, Axes) else list(ax)
        return axes[0].figure, axes
    columns = _columns_for(count)
    rows = -(-count // columns)
    fig = fig or NotebookFigure(figsize=(max(6.4, 4.3 * columns), 0.4 + 3.3 * rows))
    fig.set_layout_engine("constrained")  # which makes room for the legends
    return fig, [fig.add_subplot(rows, columns, i + 1) for i in range(count)]


def label_axes(ax: Axes, title: str, counting: str) -> None:
    """Give `ax` a title, a grid, and an x axis that counts batches, steps, epochs or ranks."""
    ax.set_title(title, parse_math=False)
    ax.set_xlabel(counting)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter(EngFormatter(sep="") if counting in ("batch", "step") else "{x:.0f}")
    ax.set_axisbelow(True)
    ax.grid(alpha=0.25)


def legend_above(ax: Axes) -> None:
    """One line between the title and the curves."""
    artists, labels = ax.get_legend_handles_labels()
    if artists:
        tight = {"borderaxespad": 0, "columnspacing": 0.9, "handlelength": 1.4, "handletextpad": 0.4}
        _legend(ax, artists, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(artists), **tight)
        ax.set_title(ax.get_title(), pad=20, parse_math=False)


def legend_below(fig: Figure, artists: Sequence[Artist], labels: Sequence[str], title: str) -> None:
    """One legend for all panels, in as many columns as fit. The figure grows to hold it."""
    width, height = fig.get_size_inches()
    for columns in range(min(4, len(labels)), 0, -1):
        legend = _legend(fig, artists, labels, loc="outside lower center", ncols=columns, handlelength=3, title=title)
        needed = np.divide(legend.get_window_extent().size, fig.dpi)
        if needed[0] <= width or columns == 1:
            break
        legend.remove()
    fig.set_size_inches(max(width, needed[0] + 0.2), height + needed[1])


def fit_y_axis(ax: Axes, curves: Sequence[np.ndarray]) -> None:
    """A steep start, a spike or a run that diverged would flatten the rest of a plain plot."""
    finite = [kept for curve in curves if len(kept := curve[np.isfinite(curve)])]
    if not finite:
        return
    low, tops = min(map(np.min, finite)), np.sort([curve.max() for curve in finite])
    usual = tops[len(tops) // 2]
    top = tops[tops <= 100 * usual].max() if usual > 0 else tops[-1]
    cut = top < tops[-1]
    if low > 0 and (top if cut else ax.dataLim.ymax) > 30 * low:
        ax.set_yscale("log")
        if cut:
            ax.set_ylim(low / 1.2, top * 1.5)
    elif cut:
        margin = 0.1 * (top - low or top)
        ax.set_ylim(low - margin, top + margin)


def _columns_for(panel_count: int) -> int:
    if panel_count == 4:  # a square, not a row of three and one panel alone
        return 2
    if panel_count > 9:
        return 4
    return min(panel_count, 3)


def _legend(owner: Axes | Figure, artists: Sequence[Artist], labels: Sequence[str], **options: Any) -> Legend:
    """Labels are the user's text: never maths, and kept even if they start with an underscore."""
    legend = owner.legend(artists, ["x"] * len(labels), fontsize="small", frameon=False, **options)
    legend.get_title().set(parse_math=False, fontsize="small")
    for text, label in zip(legend.get_texts(), labels):
        text.set(text=label, parse_math=False)
    return legend
