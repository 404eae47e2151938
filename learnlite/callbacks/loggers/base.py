"""What the loggers share: which values go out, at which steps, and where a resumed fit goes on.

The hooks run on the ranks. All that touches a logger's library runs in the process that called `fit`.
"""

import importlib.util
import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ...base.caller import hold_in_caller, in_caller
from ...base.output import say
from ...history.files import write_json
from ...history.settings import flat_settings
from ...loop.callback import Callback
from ...loop.record import Series
from ..recorder import status_after
from .sender import Point, Sender


@dataclass
class Destination:
    """A logger's open run. `describe` takes the settings, and `close` the status as a history has it."""

    run_id: str
    describe: Callable[[dict[str, Any]], None]
    write: Callable[[list[Point]], None]
    close: Callable[[str], None]


@dataclass
class Progress:
    """How far a learner has logged to one run. A copy beside the checkpoints serves a resume."""

    run_id: str
    fit: int = 1
    offset: int = 0  # the batches of earlier fits
    end: int = 0  # the same, with this fit's
    settings: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # each series' name in the logger
    written: dict[str, int] = field(default_factory=dict)  # the last step under each of those

    def next_fit(self) -> "Progress":
        return Progress(self.run_id, self.fit + 1, self.end, self.end, self.settings, self.names)

    def add_settings(self, settings: dict[str, Any]) -> None:
        """A later fit's go under `fit2.` and so on, where they differ from the first's."""
        prefix = f"fit{self.fit}." if self.fit > 1 else ""
        self.settings |= {prefix + name: value for name, value in settings.items() if self.settings.get(name) != value}


# These belong to the calling process. A callback's attributes would travel to the ranks, and be replaced by theirs.
_latest: WeakKeyDictionary[object, dict[str, Progress]] = WeakKeyDictionary()  # by learner, then by logger's key
_receivers: dict["Logger", Callable[[list[Point]], None]] = {}


class Logger(Callback):
    """A subclass opens its run in `connect`. Loggers of one class and `place` go on with the same run."""

    _raises_flags = _in_lr_find = changes_training = False

    def __init__(self, package: str, *place: object) -> None:
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"{type(self).__name__} needs a package that is missing: pip install {package}")
        self.key = f"{package}-{zlib.crc32(repr(place).encode()):08x}"
        self._taken: dict[str, int] = {}  # how many values of each series have left this rank

    def connect(self, earlier: str | None) -> Destination:
        """The run that the caller has open, or else the `earlier` one, or else a new one."""
        raise NotImplementedError

    def allowed_name(self, name: str) -> str:
        """The nearest name that the logger accepts."""
        return name

    def on_train_begin(self, **_: object) -> None:
        run, self._taken = self.learn.current_run, {}
        settings = flat_settings({**self.learn.recorder.description, "world_size": run.world.size})
        hold_in_caller(run.exits, self._session, settings, run.checkpoint_folders)

    def on_flush(self, **_: object) -> None:
        if self.learn.world.rank != 0:
            return
        points, scores = [], self.learn.recorder.score_names
        for name, series in self._series().items():
            start, self._taken[name] = self._taken.get(name, 0), len(series)
            points += [Point(step, name, value) for step, value in zip(series.steps[start:], series.values[start:])]
        # A NaN among the scores stands for a validation, or a loss, that there was not.
        points = [each for each in points if not (each.name in scores and math.isnan(each.value))]
        in_caller(self._receive, sorted(points))

    on_train_end = on_flush

    def _series(self) -> dict[str, Series]:
        recorder = self.learn.recorder
        merged = recorder.record.merged
        series = {"train_loss": merged["train/loss"], "lr": merged["lr"]}
        for name in recorder.score_names:
            if scores := merged.by_name.get(f"valid/{name}"):
                series[f"valid/{name}" if name in series else name] = scores
        for name, logged in recorder.record.logged().items():
            series[f"logged/{name}" if name in ("train_loss", "lr", *recorder.score_names) else name] = logged
        return series

    def _receive(self, points: list[Point]) -> None:
        if receiver := _receivers.get(self):  # there is none if the fit failed before the run was open
            receiver(points)

    @contextmanager
    def _session(self, settings: dict[str, Any], folders: Sequence[Path]) -> Iterator[None]:
        """In the caller: hold the run open for one fit."""
        latest, files = _latest.setdefault(self.learn, {}), [folder / f"{self.key}.json" for folder in folders]
        known = _saved_progress(files)
        if self.key in latest:
            known.append(latest[self.key].next_fit())
        destination = self.connect(known[-1].run_id if known else None)
        # Any other run gets this fit from its first batch.
        progress = next((each for each in known if each.run_id == destination.run_id), Progress(destination.run_id))
        latest[self.key], done_before = progress, dict(progress.written)

        def receive(points: list[Point]) -> None:
            points = [Point(progress.offset + step, self._name(name, progress), value) for step, name, value in points]
            progress.end = max([progress.end, *(each.step + 1 for each in points if each.name == "train_loss")])
            sender.put(each for each in points if each.step > done_before.get(each.name, -1))

        def write(points: list[Point]) -> None:
            destination.write(points)
            progress.written |= {each.name: each.step for each in points}
            _save_progress(files, progress)

        sender, error = Sender(type(self).__name__, write), None
        try:
            progress.add_settings(settings)
            _save_progress(files, progress)
            destination.describe(progress.settings)
            _receivers[self] = receive
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            _receivers.pop(self, None)
            try:
                sender.close()
            finally:
                self._close(destination, status_after(error))

    def _name(self, name: str, progress: Progress) -> str:
        if name not in progress.names:
            allowed = self.allowed_name(name)
            while allowed in progress.names.values():
                allowed += "_"
            progress.names = {**progress.names, name: allowed}  # anew, since the sender's thread may be reading it
        return progress.names[name]

    def _close(self, destination: Destination, status: str) -> None:
        try:
            destination.close(status)
        except Exception as error:  # the lines after `fit` may save the model
            say(f"{type(self).__name__} could not close its run: {error!r}", stream="stderr")


def _saved_progress(files: Sequence[Path]) -> list[Progress]:
    """That of the first file that is there, if any is."""
    for path in files:
        with suppress(OSError, ValueError, TypeError):
            return [Progress(**json.loads(path.read_bytes()))]
    return []


def _save_progress(files: Sequence[Path], progress: Progress) -> None:
    if files:
        with suppress(OSError):  # the folder of a finished fit may be read-only
            write_json(files[0], asdict(progress))
