"""Several runs side by side: finding them, naming them, and a row of results for each."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .files import RUN_FILE
from .history import History
from .names import direction
from .read import read_history
from .settings import differences
from .table import shortened

Run = str | Path | History
Runs = Run | Sequence[Run] | Mapping[str, Run]
LABEL_SETTINGS = 3
"""A label names more settings than these only if they tell more runs apart."""


def earlier_runs(folder: str | Path) -> list[Path]:
    """The runs that later ones have moved aside in `folder`, oldest first."""
    found = [path.parent for path in Path(folder).expanduser().glob(f"run-*/{RUN_FILE}")]
    return sorted(found, key=lambda path: (len(path.name), path.name))


def read_runs(runs: Runs, earlier: bool = False, per_rank: bool = True) -> list[tuple[str, History]]:
    """Each run under a name: its key in a dict, or as much of its path as tells it from the others."""
    if isinstance(runs, Mapping):
        return [(str(name), read_runs(run, per_rank=per_rank)[0][1]) for name, run in runs.items()]
    if isinstance(runs, str | os.PathLike | History):
        runs = [runs]
    listed: list[Run] = []
    for run in runs:
        if earlier and not isinstance(run, History):
            listed += earlier_runs(run)
        listed.append(run)
    paths = [Path(run).parts for run in listed if not isinstance(run, History)]
    depth = next((n for n in range(1, 20) if len({parts[-n:] for parts in paths}) == len(set(paths))), 20)
    return [
        (f"run {i}", run)
        if isinstance(run, History)
        else (str(Path(*Path(run).parts[-depth:])), read_history(run, per_rank=per_rank))
        for i, run in enumerate(listed)
    ]


def labels_of(runs: Sequence[tuple[str, History]]) -> list[str]:
    """The settings in which the runs differ, and their names where those do not tell them apart."""
    chosen: list[list[str]] = []
    for name, values in differences([history.run for _, history in runs]).items():
        column = ["" if value == "-" else f"{shortened(name)}={shortened(value)}" for value in values]
        if len(chosen) < LABEL_SETTINGS or len(set(zip(*chosen, column))) > len(set(zip(*chosen))):
            chosen.append(column)
    labels = [", ".join(column[i] for column in chosen if column[i]) for i in range(len(runs))]
    counts = Counter(labels)
    return [
        label if label and counts[label] == 1 else f"{label}, {name}".removeprefix(", ")
        for label, (name, _) in zip(labels, runs)
    ]


def best_row(history: History, name: str) -> int | None:
    """The row of a score's best value; None if it has none, or if it is not known which way is better."""
    higher = direction(history.run, name)
    if higher is None or name not in history.names or not np.isfinite(values := history[name]).any():
        return None
    return int(np.argmax(np.where(np.isfinite(values), values if higher else -values, -np.inf)))


def result(histories: Sequence[History], name: str) -> tuple[str, list[float]]:
    """A title, and each run's best value of a score, or its last where none is known to be best."""
    directions = {direction(each.run, name) for each in histories if name in each.names}
    best = directions in ({True}, {False})
    values = []
    for history in histories:
        column = history.columns.get(name, np.empty(0))
        row = best_row(history, name) if best else -1
        values.append(float(column[row]) if len(column) and row is not None else np.nan)
    return f"{'best' if best else 'last'} {name}", values
