"""`SaveBest`: keeps the model of a fit's best epoch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ..callbacks.averaging import ema_among
from ..callbacks.trackers import Mode, Monitor, Tracker
from ..history.locks import locked
from .files import model_file, prepare_folder, read_everywhere, read_file, restore, snapshot, write_file
from .frozen import fill_in, frozen_names


class SaveBest(Tracker):
    """Save under `name` whenever `monitor` is the fit's best so far. `load_at_end` ends the fit on those weights.

    A file of that name from another fit is kept, with a suffix. `frozen=False` leaves out frozen weights.
    """

    changes_training = True
    _raises_flags = False

    def __init__(
        self,
        monitor: str = "valid_loss",
        mode: Mode = "auto",
        name: str = "best",
        load_at_end: bool = False,
        *,
        frozen: bool = True,
    ) -> None:
        super().__init__(Monitor(monitor, mode))
        self.name, self.load_at_end, self.with_frozen = name, load_at_end, frozen
        self.saved_by: str | None = None  # the mark in the file that holds this fit's best
        self._lacking: list[str] = []  # the frozen weights that `load_at_end` will need beside that file

    def on_train_begin(self, **_: object) -> None:
        super().on_train_begin()
        self.saved_by, self._lacking = None, []
        if self.learn.world.rank == 0:
            prepare_folder(self._path.parent)

    def on_report(self, exception: BaseException | None = None, **_: object) -> None:
        value = self.monitor.read(self.learn) if exception is None else None
        if value is None or not self.monitor.improves(value):
            return
        world, run = self.learn.world, self.learn.current_run
        self.saved_by = mark = run.record.run_id[:12]
        with ema_among(run.events.callbacks).applied():  # the weights that were scored
            content = snapshot(self.learn, frozen=self.with_frozen)
            self._lacking = list(content.get("left_out", ())) if self.load_at_end else []
            if world.rank == 0:
                write_file(self._path, {**content, "saved_by": mark}, _taking(self._path, mark))
                _kept(self._path, mark).unlink(missing_ok=True)
        world.barrier("rank 0 to save the best model")

    def on_backward_end(self, **_: object) -> None:
        """Weights that the file lacks go into it before their first update, if they have been unfrozen since."""
        if not self._lacking or frozen_names(self.learn.current_run.strategy).issuperset(self._lacking):
            return
        whole, self._lacking = snapshot(self.learn, with_opt=False), []
        if self.learn.world.rank == 0:
            with locked(self._path.parent, patience=600):
                moved = _kept(self._path, str(self.saved_by))
                path = moved if moved.exists() else self._path
                content = read_file(path)
                if content.get("saved_by") == self.saved_by:
                    fill_in(content, whole)
                    write_file(path, content)
        self.learn.world.barrier("rank 0 to save the best model")

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        if exception is not None or self.best is None:
            return
        world, path = self.learn.world, self._path
        loading = self.load_at_end and not self.learn.current_run.position.already_finished
        lock = locked(path.parent, patience=600) if world.rank == 0 else nullcontext()
        with lock:
            content = self._take_back(loading) if world.rank == 0 else None
            if loading:
                restore(self.learn, read_everywhere(self.learn.current_run.strategy, path, content), path)
                world.barrier("every rank to load the best model")

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "saved_by": self.saved_by, "lacking": self._lacking}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.saved_by, self._lacking = state.get("saved_by"), list(state.get("lacking", ()))

    @property
    def _path(self) -> Path:
        return model_file(self.learn, self.name)

    def _take_back(self, read: bool) -> Any:
        """Give this fit's file the name again, if another fit has taken it since, and return the content."""
        path, mark = self._path, self.saved_by
        if mark and _kept(path, mark).exists() and _mark_of(path) != mark:
            _move_aside(path)
            os.replace(_kept(path, mark), path)
        if not read:
            return None
        content = read_file(path, self.learn.current_run.strategy)
        if content.get("saved_by") != mark:
            raise FileNotFoundError(f"{path} no longer holds this fit's best model. Give SaveBest a name of its own.")
        return content


@contextmanager
def _taking(path: Path, mark: str) -> Iterator[None]:
    """Make room under `path`, and keep other jobs away until the block has filled it."""
    with locked(path.parent, patience=600):
        if _mark_of(path) != mark:
            _move_aside(path)
        yield


def _move_aside(path: Path) -> None:
    if not path.exists():
        return
    mark = _mark_of(path) or next(str(number) for number in count(1) if not _kept(path, str(number)).exists())
    os.replace(path, _kept(path, mark))


def _kept(path: Path, mark: str) -> Path:
    return path.with_stem(f"{path.stem}-{mark}")


def _mark_of(path: Path) -> str | None:
    """Which fit's `SaveBest` wrote a file, if any did. Its tensors are not read."""
    with suppress(Exception):
        mark = torch.load(path, map_location="cpu", weights_only=True, mmap=True)["saved_by"]
        return mark if mark.isalnum() else None
    return None
