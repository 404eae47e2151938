"""Read a history folder, and merge its ranks."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .files import (
    PER_BATCH,
    RANK_FILE,
    RANK_KEYS,
    RUN_FILE,
    RUN_KEYS,
    SINCE_VERSION,
    TIMINGS,
    HistoryError,
    MissingHistory,
    read_array,
    read_json,
    row_shape,
    tables_of,
)
from .history import History, Logged, RankHistory, named_timings

Reader = Callable[[str, int], np.ndarray]
"""Gives one table of one rank, cut to the rows that all ranks have completed."""


def read_history(cache_path: str | Path, *, per_rank: bool = True) -> History:
    """The run in a folder, with named columns, each rank's values and the run's description.

    A running or killed job gives the part that all ranks completed. `per_rank=False` leaves `ranks` empty.
    """
    run, read = _open(cache_path)
    ranks = range(run["world_size"])
    rates, weights = np.array(read("lrs", 0)), np.array(read("batch_weights", 0))
    timings, positions = named_timings(read("timings", 0)), np.array(read("positions", 0))
    history = History(run, *_merged(read, ranks), rates, timings, weights, positions)
    history.logged = _by_name(run["logged"], read("logged", 0), len(history.losses))
    if not per_rank:
        return history
    for rank in ranks:
        losses, metrics = np.array(read("losses", rank)), np.array(read("metrics", rank))
        history.ranks.append(RankHistory(losses, metrics, named_timings(read("timings", rank))))
    return history


def read_metrics(cache_path: str | Path, n_gpus: int | None = None, reduce: bool = True) -> tuple[Any, Any]:
    """`(losses, metrics)` of a run: a loss per batch, and a row per validation with the validation loss first.

    Ranks are merged by weight. With `reduce=False`, both are lists with one array per rank, each with a
    leading axis of 1. `n_gpus` is checked against the run. An unfinished run gives a warning.
    """
    run, read = _open(cache_path)
    ranks = range(run["world_size"])
    if n_gpus is not None and n_gpus != len(ranks):
        source = Path(cache_path) / (RUN_FILE if "run_id" in run else f"losses_{len(ranks) - 1}.npy")
        raise HistoryError(f"n_gpus is {n_gpus}, but {source} shows a run on {len(ranks)} rank(s). Leave n_gpus out.")
    if run["status"] != "finished":
        warnings.warn(
            f"The run in {cache_path} is unfinished ({run['status']}); this is the part that all ranks completed.",
            stacklevel=2,
        )
    if reduce:
        return _merged(read, ranks)
    return [np.array(read("losses", r))[None] for r in ranks], [np.array(read("metrics", r))[None] for r in ranks]


def _by_name(names: list[str], rows: np.ndarray, batches: int) -> Logged:
    rows = rows[rows[:, 1] <= batches]  # rank 0 may be ahead of the others
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    parts = np.split(rows, np.searchsorted(rows[:, 0], range(1, len(names))))
    return {name: (part[:, 1].astype(int), part[:, 2]) for name, part in zip(names, parts) if len(part)}


def _merged(read: Reader, ranks: range) -> tuple[np.ndarray, np.ndarray]:
    losses = _weighted_sum((read("losses", r), read("weights", r)) for r in ranks)
    return losses, _weighted_sum((read("metrics", r), read("metric_weights", r)) for r in ranks)


def _weighted_sum(ranks: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Entries of weight zero are left out, and an entry that no rank has is NaN."""
    total: np.ndarray
    seen: np.ndarray
    for rank, (values, weights) in enumerate(ranks):
        if rank == 0:
            total, seen = np.zeros(values.shape), np.zeros(values.shape, bool)
        for start in range(0, len(values), 2**16):  # in pieces that stay in the cache
            part = slice(start, start + 2**16)
            counted = weights[part] != 0
            with np.errstate(invalid="ignore", over="ignore"):
                np.add(total[part], values[part] * weights[part], out=total[part], where=counted)
            seen[part] |= counted
    total[~seen] = np.nan
    return total


def _open(cache_path: str | Path) -> tuple[dict[str, Any], Reader]:
    folder = Path(cache_path).expanduser()
    if not folder.is_dir():
        raise MissingHistory(f"{folder} is no folder. Pass the folder learn.path/cache_dir.")
    if (folder / RUN_FILE).exists():
        return _open_run(folder)
    found = [match for path in folder.iterdir() if (match := RANK_FILE.fullmatch(path.name))]
    if not found:
        raise MissingHistory(f"{folder} holds no history: it has no {RUN_FILE} and no losses_0.npy.")
    if any(match[1] not in ("losses", "metrics") for match in found):
        raise MissingHistory(f"{folder / RUN_FILE} is missing. Copy it from the run's folder on any node.")
    return _open_fastai(folder, 1 + max(int(match[2]) for match in found))


def _open_run(folder: Path) -> tuple[dict[str, Any], Reader]:
    run = read_json(folder / RUN_FILE, RUN_KEYS)
    if run["world_size"] < 1 or not run["names"] or not all(isinstance(name, str) for name in run["names"]):
        raise HistoryError(f"{folder / RUN_FILE} is damaged: it lacks a valid world_size or names.")
    if (extra := folder / f"losses_{run['world_size']}.npy").exists():
        raise HistoryError(f"{extra} belongs to another run: {RUN_FILE} shows {run['world_size']} rank(s).")
    records = [_rank_record(folder, run, rank) for rank in range(run["world_size"])]
    run["status"] = next((each["status"] for each in records if each["status"] != "finished"), run["status"])
    run["logged"] = records[0].get("logged", [])
    batches, reports = (min(each["files"][table]["rows"] for each in records) for table in ("losses", "metrics"))
    if any(each.get("names", run["names"]) != run["names"] for each in records):
        if run["status"] == "finished":
            raise HistoryError(f"The names in {folder / RUN_FILE} are not those of the ranks: a file is damaged.")
        reports = 0  # the first validation is just changing the columns

    def read(table: str, rank: int) -> np.ndarray:
        if table not in tables_of(rank, run):
            return _stand_in(table, read("timings", 0), batches)
        promised, row = records[rank]["files"][table], row_shape(table, len(run["names"]))
        path, rows = folder / f"{table}_{rank}.npy", batches if table in PER_BATCH else reports
        if table == "logged":
            rows = promised["rows"]
        try:
            values = read_array(path, promised)[:rows]
        except HistoryError as error:
            raise type(error)(f"{error} It is listed in rank_{rank}.json.") from None
        if not rows:
            return np.empty((0, *row))
        if values.shape != (rows, *row) or (table == "logged" and values[:, 0].max() >= len(run["logged"])):
            raise HistoryError(f"{path} does not fit {RUN_FILE} and rank_{rank}.json: one of them is damaged.")
        return values

    return run, read


def _rank_record(folder: Path, run: dict[str, Any], rank: int) -> dict[str, Any]:
    path = folder / f"rank_{rank}.json"
    if not path.exists():
        raise MissingHistory(
            f"Rank {rank} is missing from {folder} ({path.name}, losses_{rank}.npy, …), though {RUN_FILE} counts it. "
            "Copy the files of every node into it."
        )
    record = read_json(path, RANK_KEYS)
    if record["run_id"] != run["run_id"]:
        raise HistoryError(f"{path} and losses_{rank}.npy belong to another run than {RUN_FILE} does.")
    logged = record.get("logged", [])
    if not isinstance(logged, list) or not all(isinstance(name, str) for name in logged):
        raise HistoryError(f"{path} is damaged: it lacks a valid list of logged names.")
    for table in tables_of(rank, run):
        entry = record["files"].get(table)
        if not isinstance(entry, dict) or not all(type(entry.get(key)) is int for key in ("rows", "crc32")):
            raise HistoryError(f"{path} is damaged, or does not fit {RUN_FILE}: it lacks a valid entry for {table}.")
    return record


def _stand_in(table: str, timings: np.ndarray, batches: int) -> np.ndarray:
    """For a table that an older format lacks: batches weigh the same, each is a step, and each row is an epoch."""
    if table == "batch_weights":
        return np.ones(batches)
    if table == "positions":
        return np.column_stack([np.arange(len(timings)), timings[:, 0]])
    return np.empty((0, 3))


def _open_fastai(folder: Path, ranks: int) -> tuple[dict[str, Any], Reader]:
    """fastai v1 wrote losses and metrics alone, so the ranks weigh the same."""
    tables = {"losses": [read_array(folder / f"losses_{rank}.npy") for rank in range(ranks)]}
    if any(folder.glob("metrics_*.npy")):
        tables["metrics"] = [read_array(folder / f"metrics_{rank}.npy") for rank in range(ranks)]
    else:
        tables["metrics"] = [np.empty((0, 1))] * ranks
    for (table, arrays), axes in zip(tables.items(), (1, 2)):
        for rank, values in enumerate(arrays):
            if values.shape != arrays[0].shape or values.ndim != axes:
                raise HistoryError(
                    f"{folder / f'{table}_{rank}.npy'} has shape {values.shape}, which does not fit this run."
                )
    batches, (epochs, width) = len(tables["losses"][0]), tables["metrics"][0].shape
    timings = np.full((epochs, len(TIMINGS)), np.nan)
    timings[:, 0] = np.linspace(0, batches, epochs + 1)[1:].round()
    tables["weights"] = [np.broadcast_to(1 / ranks, batches)] * ranks
    tables["metric_weights"] = [np.broadcast_to(1 / ranks, (epochs, width))] * ranks
    tables["lrs"], tables["timings"] = [np.empty(0)], [timings] * ranks
    tables |= {table: [_stand_in(table, timings, batches)] for table in SINCE_VERSION}
    names = ["valid_loss", *(f"metric_{i}" for i in range(1, width))]
    run = {"world_size": ranks, "names": names, "status": "finished", "logged": []}
    return run, lambda table, rank: tables[table][rank]
