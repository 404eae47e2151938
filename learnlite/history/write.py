"""Claim a folder for one run, and write one rank's files into it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .files import (
    RANK_KEYS,
    RUN_FILE,
    RUN_KEYS,
    SCORES,
    GrowingArray,
    HistoryError,
    partial_of,
    read_json,
    row_shape,
    tables_of,
    write_json,
)
from .locks import Busy, locked


def current_run(folder: Path) -> dict[str, Any]:
    """The description of the run in `folder`, or nothing if there is no readable one."""
    with suppress(OSError, HistoryError):
        return read_json(folder / RUN_FILE, {"run_id": str})
    return {}


@contextmanager
def claimed(folder: Path, run: dict[str, Any]) -> Iterator[bool]:
    """Lock `folder`, move an earlier run into a sub-folder, and describe the new one.

    Yields False, having done nothing, if another rank of the same `attempt` holds the folder.
    """
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder, run.get("attempt", "")))
            owner = True
        except Busy as busy:
            if busy.note != run.get("attempt"):
                raise HistoryError(
                    f"Another job is writing its history to {folder}. Give this one its own cache_dir."
                ) from None
            owner = False
        except OSError as error:
            raise type(error)(
                f"Cannot write history to {folder}: {error.strerror}. Choose another path or cache_dir."
            ) from None
        if owner:
            _make_room(folder, run)
            write_json(folder / RUN_FILE, run)
        yield owner


def bring_back(folder: Path, run_id: str) -> None:
    """Make a finished run the folder's current one again, if later runs have moved it aside."""
    with suppress(Busy, OSError), locked(folder):
        if current_run(folder).get("run_id") == run_id:
            return
        # Of a run that was resumed, the attempt that finished is the latest.
        for earlier in _earlier_copies(folder, run_id)[-1:]:
            own, present = _run_files(earlier), _run_files(folder)
            if all(folder / path.name in present or not (folder / path.name).exists() for path in own):
                _move_aside(folder, present)
                for path in own:
                    os.replace(path, folder / path.name)
                earlier.rmdir()


def _make_room(folder: Path, run: dict[str, Any]) -> None:
    files, ranks = _run_files(folder), run.get("world_size", 1)
    # A reader takes the losses of one rank more for a sign that two runs are mixed.
    for name in RUN_FILE, *_rank_names(ranks, run), f"losses_{ranks}.npy":
        if folder / name not in files and (folder / name).exists():
            raise HistoryError(
                f"{folder / name} is in the way, and learnlite did not write it. Move it, or choose another cache_dir."
            )
        partial_of(folder / name).unlink(missing_ok=True)
    if current_run(folder).get("run_id") == run["run_id"]:  # a resumed run writes its history again
        for path in files[:-1]:
            path.unlink()
    else:
        _move_aside(folder, files)


def _run_files(folder: Path) -> list[Path]:
    """The files of the run in `folder`, with its description last. Any others are the user's."""
    ranks, run = 0, {}
    with suppress(OSError, HistoryError):
        run = read_json(folder / RUN_FILE, RUN_KEYS)
        ranks = run["world_size"]
    if not ranks:  # if the description is damaged, the ranks' own records still vouch for their files
        with suppress(OSError, HistoryError):
            while read_json(folder / f"rank_{ranks}.json", RANK_KEYS):
                ranks += 1
    names = [*_rank_names(ranks, run), RUN_FILE] if ranks else []
    return [folder / name for name in names if (folder / name).exists()]


def _rank_names(ranks: int, run: Mapping[str, Any]) -> Iterator[str]:
    for rank in range(ranks):
        yield from (f"{table}_{rank}.npy" for table in tables_of(rank, run))
        yield f"rank_{rank}.json"


def _earlier_copies(folder: Path, run_id: str) -> list[Path]:
    copies = [path for path in folder.glob("run-*") if current_run(path).get("run_id") == run_id]
    return sorted(copies, key=lambda path: (path / RUN_FILE).stat().st_mtime_ns)


def _move_aside(folder: Path, files: list[Path]) -> None:
    # The files gather under a fixed name first, so the next run completes a move that was cut short.
    staging = folder / ".moving"
    for path in files:
        staging.mkdir(exist_ok=True)
        os.replace(path, staging / path.name)
    if staging.exists():
        staging.rename(next(path for n in count(1) if not (path := folder / f"run-{n:03}").exists()))


class RankWriter:
    """Appends what is new in a rank's tables, then records how much of each file is complete."""

    def __init__(self, folder: Path, run: dict[str, Any], rank: int) -> None:
        self.record, self.run_id, self.names = folder / f"rank_{rank}.json", run["run_id"], list(run["names"])
        tables = tables_of(rank, run)
        self.files = {t: GrowingArray(folder / f"{t}_{rank}.npy", row_shape(t, len(self.names))) for t in tables}
        self.logged: dict[str, int] = {}  # how many values of each name are written

    def rows(self, table: str) -> int:
        """How many rows of a table are written."""
        return self.files[table].rows

    def rename_scores(self, names: Sequence[str]) -> None:
        """Start the tables of scores anew, with other columns."""
        self.names = list(names)
        for table in SCORES:
            self.files[table].rows = self.files[table].crc32 = 0
        self._record("running")  # first, so that it never promises rows that are gone
        for table in SCORES:
            self.files[table] = GrowingArray(self.files[table].path, row_shape(table, len(names)))

    def append_logged(self, logged: Mapping[str, tuple[Sequence[int], Sequence[float]]]) -> None:
        """`logged` holds each name's steps and values from the start. They count from the next `write` on."""
        counts = self.logged | {name: len(steps) for name, (steps, _) in logged.items()}
        parts = [np.empty((0, 3))]
        for index, name in enumerate(counts):
            steps, values = (column[self.logged.get(name, 0) :] for column in logged[name])
            parts.append(np.column_stack([np.full(len(steps), index), steps, values]))
        self.files["logged"].append(np.concatenate(parts))
        self.logged = counts

    def write(self, tables: Mapping[str, ArrayLike], status: str) -> None:
        """`tables` hold the rows that are new."""
        for table, file in self.files.items():
            if table in tables:
                file.append(np.reshape(tables[table], (-1, *file.row)))
        self._record(status)

    def _record(self, status: str) -> None:
        files = {table: {"rows": file.rows, "crc32": file.crc32} for table, file in self.files.items()}
        names = {"names": self.names, "logged": list(self.logged)}
        write_json(self.record, {"run_id": self.run_id, "status": status, **names, "files": files})
