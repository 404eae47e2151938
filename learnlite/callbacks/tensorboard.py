"""`TensorBoard`: a fit's record as event files."""

from pathlib import Path
from typing import Any

from ..loop.callback import Callback


class TensorBoard(Callback):
    """Writes the loss and learning rate of each batch, and each epoch's scores, to `learn.path/log_dir`.

    It needs the `tensorboard` extra. Steps count on from fit to fit.
    """

    _raises_flags = _in_lr_find = False

    def __init__(self, log_dir: str | Path = "runs") -> None:
        self.log_dir, self.offset = log_dir, 0
        self.writer: Any = None

    def on_train_begin(self, iteration: int, **_: object) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.written = iteration
        if self.learn.world.rank == 0:
            self.writer = SummaryWriter(self.learn.path / Path(self.log_dir).expanduser())

    def on_batch_end(self, train: bool, iteration: int, **_: object) -> None:
        if train and iteration - self.written >= 100:  # in blocks, so that a GPU is seldom waited for
            self._write_batches()

    def on_report(self, iteration: int, last_metrics: list[float], **_: object) -> None:
        self._write_batches()
        if self.writer:
            for name, value in zip(self.learn.recorder.score_names, last_metrics):
                self.writer.add_scalar(name, value, self.offset + iteration)
            self.writer.flush()

    def on_train_end(self, iteration: int, **_: object) -> None:
        if self.writer:
            self._write_batches()
            self.writer.close()
        self.writer, self.offset = None, self.offset + iteration

    def _write_batches(self) -> None:
        recorder = self.learn.recorder
        if self.writer:
            losses, rates = recorder.record.merged["train/loss"].values, recorder.record.merged["lr"].values
            for step in range(self.written, len(rates)):
                self.writer.add_scalar("train_loss", losses[step], self.offset + step)
                self.writer.add_scalar("lr", rates[step], self.offset + step)
        self.written = len(recorder.record.merged["lr"])
