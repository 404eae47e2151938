"""The layout of a history folder, and how one file is appended to and read back."""

import io
import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 3
RUN_FILE = "run.json"
POSITIONS = ("epoch", "step")
TIMINGS = ("last_batch", "seconds", "train_seconds", "items", "data_wait", "rank_wait")
PER_BATCH = ("losses", "weights", "batch_weights", "lrs")
SCORES = ("metrics", "metric_weights")
TABLES = (*PER_BATCH, *SCORES, "timings", "positions", "logged")
ON_RANK_0 = ("batch_weights", "lrs", "positions", "logged")  # they are the same on all ranks
SINCE_VERSION = {"batch_weights": 2, "positions": 3, "logged": 3}
RUN_KEYS = {"run_id": str, "world_size": int, "names": list, "status": str}
RANK_KEYS = {"run_id": str, "status": str, "files": dict}
RANK_FILE = re.compile(rf"({'|'.join(TABLES)})_(\d+)\.npy|rank_(\d+)\.json")


class HistoryError(ValueError):
    """A history folder is damaged, incomplete or in use."""


class MissingHistory(HistoryError, FileNotFoundError):
    """A history folder, or one of its files, is not there."""


def tables_of(rank: int, run: Mapping[str, Any]) -> list[str]:
    """The tables that a rank of `run` writes."""
    known = [table for table in TABLES if SINCE_VERSION.get(table, 0) <= run.get("format_version", FORMAT_VERSION)]
    return [table for table in known if rank == 0 or table not in ON_RANK_0]


def row_shape(table: str, n_scores: int) -> tuple[int, ...]:
    """The shape of one row of a table. A logged value's row is its name's index, its step and the value."""
    if table in PER_BATCH:
        return ()
    return ({"timings": len(TIMINGS), "positions": len(POSITIONS), "logged": 3}.get(table, n_scores),)


def partial_of(path: Path) -> Path:
    """Where a file is written before it gets its name."""
    return path.with_name(f".{path.name}.partial")


def replace_file(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a reader never sees half of it."""
    partial_of(path).write_bytes(content)
    os.replace(partial_of(path), path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace a JSON file in one step."""
    replace_file(path, json.dumps(content).encode())


def read_json(path: Path, keys: Mapping[str, type]) -> dict[str, Any]:
    """A JSON object that has all of `keys`, each of its type."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError, IsADirectoryError) as error:
        raise HistoryError(f"{path} is damaged or truncated: {error}.") from None
    if not isinstance(content, dict):
        raise HistoryError(f"{path} is damaged: it holds no JSON object.")
    version = content.get("format_version", FORMAT_VERSION)
    if type(version) is not int:
        raise HistoryError(f"{path} is damaged: its format_version is no whole number.")
    if version > FORMAT_VERSION:
        raise HistoryError(
            f"{path} has the newer format version {version}; this learnlite reads {FORMAT_VERSION}. Upgrade it."
        )
    if missing := [key for key, kind in keys.items() if type(content.get(key)) is not kind]:
        raise HistoryError(f"{path} is damaged: it lacks a valid {', '.join(missing)}.")
    return content


class GrowingArray:
    """A `.npy` file that rows are appended to. NumPy pads the header so that its length stays the same."""

    def __init__(self, path: Path, row: tuple[int, ...]) -> None:
        self.path, self.row, self.rows, self.crc32 = path, row, 0, 0
        replace_file(path, self._header())  # NFS may still take this name for a file that has moved aside

    def append(self, values: np.ndarray) -> None:
        """Write the rows first and the header after, so that the file is valid at every moment."""
        if not len(values):
            return
        values = np.ascontiguousarray(values, "<f8")
        with self.path.open("r+b") as file:
            file.seek(len(self._header()) + self.rows * values[0].nbytes)  # an interrupt may have left a part
            file.write(values.data)
            file.flush()
            self.rows, self.crc32 = self.rows + len(values), zlib.crc32(values.data, self.crc32)
            file.seek(0)
            file.write(self._header())

    def _header(self) -> bytes:
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f8", "fortran_order": False, "shape": (self.rows, *self.row)}
        )
        return header.getvalue()


def read_array(path: Path, promised: dict[str, int] | None = None) -> np.ndarray:
    """Map a file, and check it against the rows and checksum that its rank has `promised`."""
    try:
        values = np.asarray(np.load(path, mmap_mode="r"))
    except FileNotFoundError:
        raise MissingHistory(f"{path} is missing. Copy the files of every node into this folder.") from None
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # NumPy parses the header as Python, so damage there raises nearly anything
        raise HistoryError(f"{path} is damaged or truncated: {error}.") from None
    if values.dtype.kind not in "fiu":
        raise HistoryError(f"{path} is damaged: it holds {values.dtype}, not numbers.")
    if promised is None:
        return values
    values = np.atleast_1d(values)[: promised["rows"]]
    whole = values.dtype == "<f8" and values.flags.c_contiguous and len(values) == promised["rows"]
    if not whole or zlib.crc32(values.ravel().data) != promised["crc32"]:
        raise HistoryError(f"{path} is not what this run wrote: it is damaged, or belongs to another run.")
    return values
