"""The older part of a fit's record, in a file that only grows, so that a checkpoint holds just what is new."""

import io
import os
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..loop.record import joined
from ..loop.run import Run
from .files import dump, saving

FILE = "record.bin"
MAX_INLINE = 4096
"""A checkpoint holds up to this many values itself, so that of a short fit needs no other file."""

Records = dict[str, Any]
"""The state of the record: under "shared", and under each rank's number."""


@dataclass
class Journal:
    """The bytes from `start` to `end` of a file: pieces of the record, each after its length. Rank 0 has the file."""

    folder: Path
    start: int = 0
    end: int = 0
    crc32: int = 0

    def take_over(self, run: Run, fit: dict[str, Any]) -> None:
        """Move the record out of a checkpoint's `fit` if it has grown large. All ranks call this together."""
        records = _records(fit)
        if _values(records) > MAX_INLINE:
            if run.world.rank == 0:
                self._append(records)
            run.record.mark_archived()
            own = run.world.gather(run.record.own.state_dict(), "Checkpoint, which every rank needs")
            fit["parts"]["record"] = run.record.state_dict()
            for parts, state in zip(fit["ranks"], own):
                parts["own record"] = state
        fit["journal"] = [self.start, self.end, self.crc32]

    def give_back(self, run: Run, fit: dict[str, Any], source: Path) -> None:
        """Make the record in a checkpoint's `fit` whole again, as far as this rank needs it."""
        start, end, crc32 = fit.get("journal", (0, 0, 0))
        if start == end:
            return
        world, same_ranks = run.world, len(fit["ranks"]) == run.world.size
        pieces = _read(source / FILE, start, end, crc32) if world.rank == 0 else []
        goes_on = bool(pieces) and same_ranks and source == self.folder
        if goes_on:
            self.start, self.end, self.crc32 = start, end, crc32
        pieces.append(_records(fit))

        def whole(key: str) -> dict[str, Any]:
            state = joined([piece[key] for piece in pieces], goes_on) if world.rank == 0 else {}
            return world.broadcast(state, what="the record of the fit so far")

        fit["parts"]["record"] = whole("shared")
        if not same_ranks:
            return
        for rank in range(world.size):
            state = whole(str(rank))
            if rank == world.rank:
                fit["ranks"][rank]["own record"] = state

    def _append(self, records: Records) -> None:
        path, buffer = self.folder / FILE, io.BytesIO()
        dump(records, buffer)
        piece = buffer.tell().to_bytes(8) + buffer.getvalue()
        with saving(path), path.open("ab") as file:
            if self.start == self.end:  # older checkpoints may need what is there
                self.start = self.end = file.tell()
            file.truncate(self.end)
            file.write(piece)
            file.flush()
            os.fsync(file.fileno())
        self.end, self.crc32 = self.end + len(piece), zlib.crc32(piece, self.crc32)


def _records(fit: dict[str, Any]) -> Records:
    own = {str(rank): parts["own record"] for rank, parts in enumerate(fit["ranks"])}
    return {"shared": fit["parts"]["record"], **own}


def _values(state: object) -> int:
    """How many values would leave the checkpoint: each series keeps its last."""
    if not isinstance(state, dict):
        return 0
    return max(0, len(state["values"]) - 1) if "values" in state else sum(map(_values, state.values()))


def _read(path: Path, start: int, end: int, crc32: int) -> list[Records]:
    """Without the file, the fit still has its weights, which are worth more than its curves."""
    content = path.read_bytes()[start:end] if path.exists() else b""
    if len(content) != end - start or zlib.crc32(content) != crc32:
        warnings.warn(f"{path} is damaged or missing. The fit goes on, but its earlier losses are NaN.", stacklevel=2)
        return []
    pieces, file = [], io.BytesIO(content)
    while length := int.from_bytes(file.read(8)):
        pieces.append(torch.load(io.BytesIO(file.read(length)), weights_only=True))
    return pieces
