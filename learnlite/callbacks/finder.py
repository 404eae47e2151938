"""The learning-rate finder."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..base.world import Number
from ..history.curves import smoothed
from ..loop.callback import Callback, Changes
from ..loop.parts import modes_kept, undone


class LRFinder(Callback):
    """Raises the rate at each update until the loss over all ranks diverges, then undoes all training."""

    _order = -1

    def __init__(self, start_lr: float, end_lr: float, num_it: int, stop_div: bool) -> None:
        if not 0 < start_lr < end_lr or num_it < 2:
            raise ValueError("lr_find needs 0 < start_lr < end_lr, and num_it of 2 or more.")
        self.rates = np.geomspace(start_lr, end_lr, num_it).tolist()
        self.stop_div = stop_div
        self.done = 0  # updates
        self.average = 0.0  # of the loss, moving
        self.best = math.inf

    @contextmanager
    def around(self, fitting: bool) -> Iterator[None]:
        with undone(self.learn.current_run), modes_kept(self.learn.bare_model):
            yield

    def on_train_begin(self, **_: object) -> Changes:
        return {"skip_validate": True}

    def on_batch_begin(self, train: bool, **_: object) -> None:
        if not train:
            return
        for opt in self.learn.opts:
            for group in opt.param_groups:
                group["lr"] = self.rates[self.done]

    def on_batch_end(self, train: bool, batch_loss: Number, **_: object) -> Changes:
        if not train or self.learn.optimizers.accumulating:
            return None
        self.done += 1
        self.average = 0.8 * self.average + 0.2 * float(batch_loss)
        loss = self.average / (1 - 0.8**self.done)
        self.best = min(self.best, loss)
        diverged = not math.isfinite(loss) or (self.done > 5 and loss > self.best + 3 * abs(self.best))
        return {"stop_training": self.done == len(self.rates) or (self.stop_div and diverged)}

    def on_train_end(self, **_: object) -> None:
        """Suggest a tenth of the rate at which the smoothed loss was lowest."""
        history = self.learn.recorder.history
        places, losses = smoothed(history.losses)
        if np.isfinite(losses).any():
            lowest = history.lrs[int(places[np.nanargmin(losses)])]
            self.learn.recorder.suggestion = max(self.rates[0], float(lowest) / 10)
