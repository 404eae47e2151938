"""Figures of one run or several. They need no display, and leave pyplot's state alone."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from .curves import envelope, non_finite, smoothed
from .history import History
from .names import direction
from .read import read_history

Run = str | Path | History


class NotebookFigure(Figure):
    """An ordinary figure that a notebook can show without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot_metrics(path_or_paths: Run | Sequence[Run], fig: Figure | None = None) -> Figure:
    """Plot the losses, each metric with its best epoch, and the learning rate. Several runs are compared.

    Runs are history folders or `History` objects. Pass `fig=plt.figure()` to get a window.
    """
    runs = _labelled(path_or_paths)
    names = list(dict.fromkeys(name for history in runs.values() for name in history.names[1:]))
    with_rates = any(len(history.lrs) for history in runs.values())
    fig, axes = _panels(fig, 1 + len(names) + with_rates)
    for index, (label, history) in enumerate(runs.items()):
        style = {"label": label, "color": f"C{index}"} if len(runs) > 1 else {}
        draw_losses(axes[0], history, **style)
        for ax, name in zip(axes[1:], names):
            draw_metric(ax, history, name, **style)
        if with_rates:
            draw_rates(axes[-1], history, style.get("color", "C0"))
    title = [
        f"{label}: {history.summary()}" for label, history in runs.items() if len(runs) == 1 or not history.finished
    ]
    fig.suptitle("\n".join(title), parse_math=False, fontsize="medium")
    return fig


def plot_ranks(path: Run, fig: Figure | None = None) -> Figure:
    """Plot the ranks side by side: losses, speed and waits. A slow rank is the one that waits least for the others."""
    ((label, history),) = _labelled(path).items()
    columns: dict[str, list[Any]] = {
        "training loss": [rank.losses for rank in history.ranks],
        "validation loss": [rank.metrics[:, 0] for rank in history.ranks],
        "items per second": [rank.timings["items_per_second"] for rank in history.ranks],
    }
    for title, name in ("waiting for data", "data_wait"), ("waiting for other ranks", "rank_wait"):
        columns[f"{title}, % of time"] = [100 * rank.timings[name] / rank.timings["seconds"] for rank in history.ranks]
    fig, axes = _panels(fig, len(columns))
    for ax, (title, ranks) in zip(axes, columns.items()):
        means = np.array([x.mean() if len(x := own[np.isfinite(own)]) else np.nan for own in ranks])
        bars = ax.bar(range(len(means)), means, 0.8 if len(means) <= 32 else 1.0, color="C0")
        if len(means) <= 8:
            ax.bar_label(bars, [_bar_text(mean) for mean in means], fontsize="small")
        elif np.isfinite(means).any() and np.nanmax(off := abs(means - np.nanmedian(means))) > 0.1 * np.nanmax(means):
            odd = int(np.nanargmax(off))
            bars[odd].set(color="C1", label=f"rank {odd}, furthest from the median")
            _legend(ax)
        ax.margins(y=0.2)
        _label(ax, title, "rank")
    fig.suptitle(f"{label}: means over {history.summary()}", parse_math=False, fontsize="medium")
    return fig


def draw_losses(ax: Axes, history: History, label: str = "", color: str | None = None) -> None:
    """Raw and smoothed training loss, its spread over ranks, and the validation loss."""
    line = color or "C0"
    ax.plot(*envelope(history.losses), color=line, alpha=0.4, linewidth=0.8)
    x, y = smoothed(history.losses)
    if len(history.ranks) > 1 and len(x):
        own = [smoothed(rank.losses)[1] for rank in history.ranks]
        spread = "_" if label else "range of ranks"
        ax.fill_between(x, np.fmin.reduce(own), np.fmax.reduce(own), color=line, alpha=0.2, linewidth=0, label=spread)
    ax.plot(x, y, color=line, marker="." if len(x) < 3 else "", label=label or "training")
    valid = history.metrics[:, 0]
    if np.isfinite(valid).any():
        ends, name = history.timings["last_batch"] - 1, "_" if label else "validation"
        ax.plot(ends, _finite(valid), "--", marker=_marker(valid), color=color or "C1", label=name)
    if len(broken := non_finite(history.losses)):
        ax.plot(
            broken, np.full(len(broken), 0.97), "|", color="C3", transform=ax.get_xaxis_transform(), label="NaN or inf"
        )
    # A spike or a steep start would flatten the rest of a linear plot.
    if np.isfinite(y).any() and np.nanmin(y) > 0 and np.nanmax(ax.dataLim.ymax) > 30 * np.nanmin(y):
        ax.set_yscale("log")
    _label(ax, "loss (dashed: validation)" if label else "loss", "batch")
    _legend(ax)


def draw_metric(ax: Axes, history: History, name: str, label: str = "", color: str = "C0") -> None:
    """One metric by epoch, with a star on the best if it is known which way is better."""
    _label(ax, name, "epoch")
    values = _finite(history.metrics[:, history.names.index(name)]) if name in history.names else np.empty(0)
    if not np.isfinite(values).any():
        return
    higher = direction(history.run, name)
    ax.plot(values, marker=_marker(values), color=color, label=label if higher is None else "")
    if higher is not None:
        best = int(np.nanargmax(values) if higher else np.nanargmin(values))
        note = f"{label}{': ' if label else ''}best {values[best]:.4g} at epoch {best}"
        ax.plot(best, values[best], "*", markersize=13, color=color, markeredgecolor="black", label=note)
    if label or higher is not None:
        _legend(ax)


def draw_rates(ax: Axes, history: History, color: str = "C0") -> None:
    """The learning rate by batch."""
    ax.plot(*envelope(history.lrs), color=color, marker="." if len(history.lrs) < 3 else "")
    _label(ax, "learning rate", "batch")


def draw_finder(ax: Axes, history: History, suggestion: float | None) -> None:
    """The smoothed loss against the learning rate."""
    x, y = smoothed(history.losses)
    ax.plot(history.lrs[x.astype(int)], y)
    if suggestion:
        ax.axvline(suggestion, color="C1", linestyle="--", label=f"suggested: {suggestion:.2g}")
        _legend(ax)
    if np.isfinite(y).any() and np.nanmin(y) > 0 and np.isfinite(y[0]):
        ax.set_ylim(0.8 * np.nanmin(y), min(np.nanmax(y) * 1.05, 2 * y[0]))
    ax.set(xscale="log", xlabel="learning rate", title="loss")


def panels(count: int, ax: Axes | Sequence[Axes] | None = None) -> tuple[Any, list[Axes]]:
    """The given axes and their figure, or `count` new ones."""
    if ax is None:
        return _panels(None, count)
    axes = [ax] if isinstance(ax, Axes) else list(ax)
    return axes[0].figure, axes


def _panels(fig: Figure | None, count: int) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    fig = fig or NotebookFigure(figsize=(max(6.4, 4.3 * columns), 0.4 + 3.3 * rows), layout="constrained")
    return fig, [fig.add_subplot(rows, columns, i + 1) for i in range(count)]


def _labelled(runs: Run | Sequence[Run]) -> dict[str, History]:
    listed = [runs] if isinstance(runs, str | os.PathLike | History) else list(runs)
    if not listed:
        raise ValueError("There is no run to plot: pass at least one history folder.")
    paths = [Path(run).parts for run in listed if not isinstance(run, History)]
    depth = next((n for n in range(1, 20) if len({parts[-n:] for parts in paths}) == len(set(paths))), 20)
    return dict(
        (f"run {i}", run) if isinstance(run, History) else (str(Path(*Path(run).parts[-depth:])), read_history(run))
        for i, run in enumerate(listed)
    )


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _marker(values: np.ndarray) -> str:
    finite = np.isfinite(values)
    if finite.sum() <= 30:
        return "o"
    return "" if finite.all() else "."  # a value between two gaps has no line to show it


def _bar_text(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _label(ax: Axes, title: str, counting: str) -> None:
    ax.set_title(title, parse_math=False)
    ax.set_xlabel(counting)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter(EngFormatter(sep="") if counting == "batch" else "{x:.0f}")
    ax.set_axisbelow(True)
    ax.grid(alpha=0.25)


def _legend(ax: Axes) -> None:
    """Labels are the user's text: never maths, and kept even if they start with an underscore."""
    artists = [*ax.lines, *ax.collections, *ax.patches]
    named = [
        a
        for a in artists
        if not str(a.get_label()).startswith(("_child", "_nolegend")) and a.get_label() not in ("_", "", None)
    ]
    for text, artist in zip(ax.legend(named, ["x"] * len(named), fontsize="small").get_texts(), named):
        text.set(text=artist.get_label(), parse_math=False)
