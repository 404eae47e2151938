"""`SaveBest`: keeps the model of a fit's best epoch."""

from ..callbacks.trackers import Mode, Monitor, Tracker
from .files import model_file, prepare_folder, read_everywhere, restore


class SaveBest(Tracker):
    """Save under `name` whenever `monitor` is the fit's best so far. `load_at_end` ends the fit on those weights."""

    def __init__(
        self, monitor: str = "valid_loss", mode: Mode = "auto", name: str = "best", load_at_end: bool = False
    ) -> None:
        super().__init__(Monitor(monitor, mode))
        self.name, self.load_at_end = name, load_at_end

    def on_train_begin(self, **_: object) -> None:
        super().on_train_begin()
        if self.learn.world.rank == 0:
            prepare_folder(model_file(self.learn, self.name).parent)

    def on_epoch_end(self, exception: BaseException | None = None, **_: object) -> None:
        value = self.monitor.read(self.learn) if exception is None else None
        if value is not None and self.monitor.improves(value):
            self.learn.save(self.name)

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        if self.load_at_end and exception is None and self.best is not None:
            world, path = self.learn.world, model_file(self.learn, self.name)
            restore(self.learn, read_everywhere(world, path), path)
