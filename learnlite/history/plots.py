"""Figures of one run or several."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .axes import fit_y_axis, label_axes, legend_above, legend_below, panels
from .compare import Run, Runs, best_row, labels_of, read_runs, result
from .curves import envelope, non_finite, smoothed
from .history import History
from .logged import logged_groups
from .names import direction
from .table import shortened

LINE_STYLES = ("-", "--", ":", "-.")
"""Each serves for ten runs, one in each colour."""
MAX_LOGGED = 12


def plot_metrics(
    path_or_paths: Runs,
    fig: Figure | None = None,
    *,
    labels: Sequence[str] | None = None,
    earlier: bool = False,
    logged: str | Sequence[str] | None = None,
) -> Figure:
    """Plot the losses, each metric with its best row, logged values and the rate. Several runs are compared.

    Runs are history folders or `History` objects. They are labelled by the settings in which they differ, unless
    you pass `labels` or a dict of runs. `earlier=True` adds each folder's earlier runs.
    `logged` picks values by name or by a pattern such as "grad/*"; by default the first twelve are drawn.
    It returns a matplotlib `Figure`; for `plt.show()`, pass `fig=plt.figure()`.
    """
    runs = read_runs(path_or_paths, earlier)
    if not runs:
        raise ValueError("There is no run to plot: pass at least one history folder.")
    if labels is None:
        labels = [name for name, _ in runs] if isinstance(path_or_paths, Mapping) else labels_of(runs)
    labels = [labels] if isinstance(labels, str) else list(map(str, labels))
    if len(labels) != len(runs):
        raise ValueError(f"There are {len(labels)} label(s) for {len(runs)} run(s). Pass one label for each run.")
    histories = [history for _, history in runs]
    groups = logged_groups(histories, logged)
    note = ""
    if logged is None and len(groups) > MAX_LOGGED:
        note = f"{len(groups) - MAX_LOGGED} more logged values are not drawn: pick some with logged= or --logged"
        groups = groups[:MAX_LOGGED]
    if len(runs) > 1:
        fig = _plot_several(histories, labels, [name for group in groups for name in group], fig)
        title = note
    else:
        fig = _plot_one(histories[0], groups, fig)
        title = f"{labels[0]}: {histories[0].summary()}\n{note}".strip()
    if title:
        fig.suptitle(title, parse_math=False, fontsize="medium")
    return fig


def _plot_one(history: History, groups: Sequence[Sequence[str]], fig: Figure | None) -> Figure:
    fig, axes = panels(len(history.names) + len(groups) + bool(len(history.lrs)), fig=fig)
    draw_losses(axes[0], history)
    for ax, name in zip(axes[1:], history.names[1:]):
        draw_metric(ax, history, name)
    for ax, group in zip(axes[len(history.names) :], groups):
        _draw_group(ax, history, group)
    if len(history.lrs):
        draw_rates(axes[-1], history)
    return fig


def _plot_several(histories: list[History], labels: Sequence[str], logged: list[str], fig: Figure | None) -> Figure:
    """A panel per quantity, with one line per run in each."""
    unit = "step" if any(each.unit == "step" for each in histories) else "epoch"
    styles: list[dict[str, Any]] = [
        {"color": f"C{i % 10}", "linestyle": LINE_STYLES[i // 10 % len(LINE_STYLES)]} for i in range(len(labels))
    ]
    names = list(dict.fromkeys(name for each in histories for name in each.names if np.isfinite(each[name]).any()))
    with_rates = any(len(history.lrs) for history in histories)
    fig, axes = panels(1 + len(names) + len(logged) + with_rates, fig=fig)
    curves = [_draw_smoothed(axes[0], each.losses, **style) for each, style in zip(histories, styles)]
    label_axes(axes[0], "train_loss, smoothed", "batch")
    fit_y_axis(axes[0], curves)
    for ax, name in zip(axes[1:], names):
        having = [(each, style) for each, style in zip(histories, styles) if name in each.names]
        for history, style in having:
            _draw_score(ax, history, name, unit, markersize=3, **style)
        if direction(having[0][0].run, name) is False:  # elsewhere, the run that towers over the rest may be the best
            fit_y_axis(ax, [history[name] for history, _ in having])
    for ax, name in zip(axes[1 + len(names) :], logged):
        series = [(each.logged[name], style) for each, style in zip(histories, styles) if name in each.logged]
        curves = [_draw_logged(ax, *pair, markersize=3, **style) for pair, style in series]
        fit_y_axis(ax, [np.concatenate(curves)])
        label_axes(ax, shortened(name, 45), "batch")
    if with_rates:
        for history, style in zip(histories, styles):
            draw_rates(axes[-1], history, **style)
        peaks = [history.lrs.max() for history in histories if history.lrs.any()]
        if peaks and max(peaks) > 30 * min(peaks):
            axes[-1].set(yscale="log", ylim=(min(peaks) / 30, max(peaks) * 2))

    # The legend gives each run's result in the first metric, or else in a loss.
    headline = next((name for name in names if name != "valid_loss"), names[0] if names else "train_loss")
    title, values = result(histories, headline)
    entries = []
    for label, history, value in zip(labels, histories, values):
        number = f":  {value:.4g}" if np.isfinite(value) else ""
        entries.append(label + number + ("" if history.finished else f"  ({history.run['status']})"))
    legend_below(fig, [Line2D([], [], **style) for style in styles], entries, f"run:  {title}")
    return fig


def plot_ranks(path: Run, fig: Figure | None = None) -> Figure:
    """Plot the ranks side by side: losses, speed and waits. A slow rank is the one that waits least for the others."""
    ((label, history),) = read_runs(path)
    columns: dict[str, list[Any]] = {
        "training loss": [rank.losses for rank in history.ranks],
        "validation loss": [rank.metrics[:, 0] for rank in history.ranks],
        "items per second": [rank.timings["items_per_second"] for rank in history.ranks],
    }
    for title, name in ("waiting for data", "data_wait"), ("waiting for other ranks", "rank_wait"):
        columns[f"{title}, % of time"] = [100 * rank.timings[name] / rank.timings["seconds"] for rank in history.ranks]
    fig, axes = panels(len(columns), fig=fig)
    for ax, (title, ranks) in zip(axes, columns.items()):
        means = np.array([x.mean() if len(x := own[np.isfinite(own)]) else np.nan for own in ranks])
        bars = ax.bar(range(len(means)), means, 0.8 if len(means) <= 32 else 1.0, color="C0")
        if len(means) <= 8:
            ax.bar_label(bars, [_bar_text(mean) for mean in means], fontsize="small")
        elif np.isfinite(means).any() and np.nanmax(off := abs(means - np.nanmedian(means))) > 0.1 * np.nanmax(means):
            odd = int(np.nanargmax(off))
            bars[odd].set(color="C1", label=f"rank {odd}, furthest from the median")
        ax.margins(y=0.2)
        label_axes(ax, title, "rank")
        legend_above(ax)
    fig.suptitle(f"{label}: means over {history.summary()}", parse_math=False, fontsize="medium")
    return fig


def draw_losses(ax: Axes, history: History) -> None:
    """Raw and smoothed training loss, its spread over ranks, and the validation loss."""
    ax.plot(*envelope(history.losses), color="C0", alpha=0.4, linewidth=0.8)
    curve = _draw_smoothed(ax, history.losses, color="C0", label="training")
    if len(history.ranks) > 1 and len(curve):
        x, own = smoothed(history.losses)[0], [smoothed(rank.losses)[1] for rank in history.ranks]
        low, high = np.fmin.reduce(own), np.fmax.reduce(own)
        ax.fill_between(x, low, high, color="C0", alpha=0.2, linewidth=0, label="range of ranks")
    if np.isfinite(valid := history.metrics[:, 0]).any():
        ends = history.timings["last_batch"] - 1
        ax.plot(ends, _finite(valid), "--", marker=_marker(valid), color="C1", label="validation")
    fit_y_axis(ax, [curve])
    label_axes(ax, "loss", "batch")
    legend_above(ax)


def draw_metric(ax: Axes, history: History, name: str) -> None:
    """One metric by row, with a star on the best if it is known which way is better."""
    _draw_score(ax, history, name, history.unit, color="C0")
    legend_above(ax)


def draw_rates(ax: Axes, history: History, **style: Any) -> None:
    """The learning rate by batch."""
    ax.plot(*envelope(history.lrs), marker="." if len(history.lrs) < 3 else "", **style)
    label_axes(ax, "learning rate", "batch")


def draw_finder(ax: Axes, history: History, suggestion: float | None) -> None:
    """The smoothed loss against the learning rate."""
    x, y = smoothed(history.losses)
    ax.plot(history.lrs[x.astype(int)], y)
    if suggestion:
        ax.axvline(suggestion, color="C1", linestyle="--", label=f"suggested: {suggestion:.2g}")
    if np.isfinite(y).any() and np.nanmin(y) > 0 and np.isfinite(y[0]):
        ax.set_ylim(0.8 * np.nanmin(y), min(np.nanmax(y) * 1.05, 2 * y[0]))
    ax.set(xscale="log", xlabel="learning rate", title="loss")
    legend_above(ax)


def _draw_smoothed(ax: Axes, values: np.ndarray, steps: np.ndarray | None = None, **style: Any) -> np.ndarray:
    """Draw the moving average and return it. Ticks along the top mark values that are not finite."""
    x, y = smoothed(values)
    broken = non_finite(values)
    if steps is not None:
        x, broken = steps[x.astype(int)], steps[broken]
    ax.plot(x, y, marker="." if len(x) < 3 else "", **style)
    if len(broken):
        color, top = "C3" if "label" in style else style["color"], ax.get_xaxis_transform()
        ax.plot(broken, np.full(len(broken), 0.97), "|", color=color, transform=top, label="NaN or inf")
    return y


def _draw_logged(ax: Axes, steps: np.ndarray, values: np.ndarray, **style: Any) -> np.ndarray:
    """Draw a few values as they are, and many smoothed. Return the curve."""
    if len(values) > 50:
        return _draw_smoothed(ax, values, steps, **style)
    ax.plot(steps, _finite(values), marker=_marker(values), **style)
    return values


def _draw_group(ax: Axes, history: History, names: Sequence[str]) -> None:
    """A logged value, with its namesakes from validation."""
    steps, values = history.logged[names[0]]
    places, raw = envelope(values)
    ax.plot(steps[places], raw, color="C0", alpha=0.4, linewidth=0.8)
    curves = [_draw_logged(ax, steps, values, color="C0", label="training" if names[1:] else None)]
    for index, name in enumerate(names[1:], 1):
        label = name.removesuffix(f"_{names[0]}")
        label = "validation" if label == "valid" else label
        curves.append(_draw_logged(ax, *history.logged[name], color=f"C{index}", linestyle="--", label=label))
    fit_y_axis(ax, [np.concatenate(curves)])
    label_axes(ax, shortened(names[0], 45), "batch")
    legend_above(ax)


def _draw_score(ax: Axes, history: History, name: str, unit: str, **style: Any) -> None:
    x, values = history[unit], _finite(history[name])
    label_axes(ax, shortened(name, 45), unit)
    ax.plot(x, values, marker=_marker(values), **style)
    if (best := best_row(history, name)) is not None:
        note = f"best {values[best]:.4g} at {unit} {x[best]}"
        ax.plot(x[best], values[best], "*", color=style["color"], ms=10, mec="black", mew=0.5, zorder=3, label=note)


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
