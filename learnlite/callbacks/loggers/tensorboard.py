"""`TensorBoard`: a fit's record as event files."""

from pathlib import Path
from typing import Any

from .base import Destination, Logger
from .sender import Point


class TensorBoard(Logger):
    """Writes the losses, rates, scores, logged values and settings to `learn.path/log_dir`.

    It needs the `tensorboard` extra. Steps count training batches, on from fit to fit.
    """

    def __init__(self, log_dir: str | Path = "runs") -> None:
        super().__init__("tensorboard", str(log_dir))
        self.log_dir = log_dir

    def connect(self, earlier: str | None) -> Destination:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from torch.utils.tensorboard import SummaryWriter

        folder = self.learn.path / Path(self.log_dir).expanduser()
        writer = SummaryWriter(str(folder))

        def describe(settings: dict[str, Any]) -> None:
            # `add_hparams` would make a second run, in a folder of its own.
            simple = {name: each if isinstance(each, int | float) else str(each) for name, each in settings.items()}
            assert writer.file_writer
            writer.file_writer.add_summary(hparams_pb(simple))

        def write(points: list[Point]) -> None:
            for step, name, value in points:
                writer.add_scalar(name, value, step)
            writer.flush()

        return Destination(str(folder.resolve()), describe, write, lambda status: writer.close())
