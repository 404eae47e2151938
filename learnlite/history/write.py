"""Claim a folder for one run, and write one rank's files into it."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .files import (
    RANK_FILE,
    RUN_FILE,
    GrowingArray,
    HistoryError,
    read_json,
    row_shape,
    tables_of,
    write_json,
)

_held: set[Path] = set()  # the system's locks do not keep a process from itself


def current_run(folder: Path) -> dict[str, Any]:
    """The description of the run in `folder`, or nothing if there is no readable one."""
    with suppress(OSError, HistoryError):
        return read_json(folder / RUN_FILE, ())
    return {}


@contextmanager
def claimed(folder: Path, run: dict[str, Any]) -> Iterator[None]:
    """Lock `folder`, move an earlier run into a sub-folder, and describe the new one."""
    busy = HistoryError(f"Another job is writing its history to {folder}. Give this one its own cache_dir.")
    if folder in _held:
        raise busy
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("ab")
    except OSError as error:
        raise type(error)(
            f"Cannot write history to {folder}: {error.strerror}. Choose another path or cache_dir."
        ) from None
    with lock:
        try:
            _lock(lock.fileno())
        except (BlockingIOError, PermissionError):
            raise busy from None
        _held.add(folder)
        try:
            _make_room(folder, run["run_id"])
            write_json(folder / RUN_FILE, run)
            yield
        finally:
            _held.remove(folder)


def _lock(descriptor: int) -> None:
    """A lock that dies with the process, and that forked loader workers do not inherit."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _make_room(folder: Path, run_id: str) -> None:
    files = sorted(path for path in folder.iterdir() if RANK_FILE.fullmatch(path.name))
    if current_run(folder).get("run_id") == run_id:  # a resumed run writes its history again
        for path in files:
            path.unlink()
        return
    files += [path for path in [folder / RUN_FILE] if path.exists()]
    if not files:
        return
    # The files gather under a fixed name first, so the next run completes a move that was cut short.
    staging = folder / ".moving"
    staging.mkdir(exist_ok=True)
    for path in files:
        os.replace(path, staging / path.name)
    staging.rename(next(path for n in count(1) if not (path := folder / f"run-{n:03}").exists()))


class RankWriter:
    """Appends what is new in a rank's tables, then records how much of each file is complete."""

    def __init__(self, folder: Path, run: dict[str, Any], rank: int) -> None:
        self.record, self.run_id = folder / f"rank_{rank}.json", run["run_id"]
        tables = tables_of(rank)
        self.files = {t: GrowingArray(folder / f"{t}_{rank}.npy", row_shape(t, len(run["names"]))) for t in tables}

    def rows(self, table: str) -> int:
        """How many rows of a table are written."""
        return self.files[table].rows

    def write(self, tables: Mapping[str, ArrayLike], status: str) -> None:
        """`tables` hold the rows that are new."""
        for table, file in self.files.items():
            if len(new := np.reshape(tables[table], (-1, *file.row))):
                file.append(new)
        files = {table: {"rows": file.rows, "crc32": file.crc32} for table, file in self.files.items()}
        write_json(self.record, {"run_id": self.run_id, "status": status, "files": files})
