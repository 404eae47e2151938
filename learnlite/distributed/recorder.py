"""`DistributedRecorder`: writes each rank's history."""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..history.files import FORMAT_VERSION, RUN_FILE, write_json
from ..history.write import RankWriter, bring_back, claimed, current_run
from ..loop.callback import LearnerCallback
from .trainer import GpuIds

if TYPE_CHECKING:
    from ..learner import Learner


class DistributedRecorder(LearnerCallback):
    """Writes this rank's history under `learn.path/cache_dir` every few seconds, and with each checkpoint.

    `read_metrics` merges the ranks' files. They are named by global rank, whatever `cuda_id` is.
    """

    _order = -9  # straight after the recorder, so that a later callback's error loses nothing
    _raises_flags = _in_lr_find = changes_training = False

    def __init__(self, learn: "Learner", cuda_id: GpuIds = None, cache_dir: str | Path = "tmp") -> None:
        super().__init__(learn)
        self.cuda_id, self.cache_dir = cuda_id, cache_dir
        self._writer: RankWriter | None = None

    @property
    def folder(self) -> Path:
        """Where the files go."""
        return Path(self.learn.path / Path(self.cache_dir).expanduser()).resolve()

    def on_train_begin(self, **_: object) -> None:
        learn, world, recorder = self.learn, self.learn.world, self.learn.recorder
        record = recorder.record
        if learn.current_run.position.already_finished:
            if world.rank == 0:
                bring_back(self.folder, record.run_id)
            return
        run: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "run_id": record.run_id,
            "attempt": uuid.uuid4().hex,
            "started": record.started,
            "status": "running",
            "world_size": world.size,
            "names": list(recorder.score_names),
            "higher_is_better": recorder.higher_is_better,
            **recorder.description,
            "device": world.device.type,
            "torch": str(torch.__version__),
        }
        self._run = world.broadcast(run)
        self._folder = self.folder
        self._owner = False  # of the folder on this node
        record.run_id, record.started = self._run["run_id"], self._run["started"]
        # Rank 0 claims its folder, then the first rank that sees no sign of that claims its own, and so on.
        seeing, settled = [False], False
        while not all(seeing):
            if world.rank == seeing.index(False):
                # With cached lookups, as on NFS, only the lock may show that the folder is shared.
                self._owner = learn.current_run.exits.enter_context(claimed(self._folder, self._run))
                settled = True
            world.barrier("the history folder")
            settled = settled or current_run(self._folder).get("attempt") == self._run["attempt"]
            seeing = world.gather(settled, "the history folder")
        self._writer = RankWriter(self._folder, self._run, world.rank)
        learn.current_run.exits.callback(setattr, self, "_writer", None)
        self.on_flush()

    def on_flush(self, **_: object) -> None:
        if self._writer:
            self._write(self._writer)

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        recorder = self.learn.recorder
        if self._writer is None:
            return
        self._write(self._writer)
        if self._owner:
            error = {} if exception is None else {"error": f"{type(exception).__name__}: {exception}".splitlines()[0]}
            write_json(self._folder / RUN_FILE, {**self._run, "status": recorder.status, **error})
        if exception is None:  # before the last checkpoint says that nothing is left to do
            self.learn.world.barrier("the history files")

    def _write(self, writer: RankWriter) -> None:
        recorder = self.learn.recorder
        if writer.names != recorder.score_names:  # a metric's result has shown which columns it has
            writer.rename_scores(recorder.score_names)
            self._run |= {"names": writer.names, "higher_is_better": recorder.higher_is_better}
            if self._owner:
                write_json(self._folder / RUN_FILE, self._run)
        done = writer.rows
        losses = recorder.record.own["train/loss"]
        scores = [recorder.record.own[f"valid/{name}"] for name in recorder.score_names]
        new: dict[str, ArrayLike] = {
            "losses": losses.values[done("losses") :],
            "weights": losses.weights[done("weights") :],
            "metrics": np.column_stack([score.values[done("metrics") :] for score in scores]),
            "metric_weights": np.column_stack([score.weights[done("metric_weights") :] for score in scores]),
            "timings": recorder.timings(done("timings")),
        }
        if self.learn.world.rank == 0:
            merged = recorder.record.merged
            new["batch_weights"] = merged["train/loss"].weights[done("batch_weights") :]
            new["lrs"], new["positions"] = merged["lr"].values[done("lrs") :], recorder.positions(done("positions"))
            writer.append_logged({name: (each.steps, each.values) for name, each in recorder.record.logged().items()})
        writer.write(new, recorder.status)
