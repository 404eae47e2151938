"""The learning-rate finder."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..data.batches import cpu_copy
from ..data.plan import generators
from ..history.curves import smoothed
from ..loop.callback import Callback, Changes
from ..loop.job import swapped


class LRFinder(Callback):
    """Raises the rate at each update until the loss over all ranks diverges, then undoes all training."""

    _order = -1

    def __init__(self, start_lr: float, end_lr: float, num_it: int, stop_div: bool) -> None:
        if not 0 < start_lr < end_lr or num_it < 2:
            raise ValueError("lr_find needs 0 < start_lr < end_lr, and num_it of 2 or more.")
        self.rates, self.stop_div = np.geomspace(start_lr, end_lr, num_it).tolist(), stop_div
        self.done, self.average, self.best = 0, 0.0, math.inf

    @contextmanager
    def around(self, fitting: bool) -> Iterator[None]:
        learn = self.learn
        weights = [(module, cpu_copy(module.state_dict())) for module in learn.modules().values()]
        layers = [(module, module.training) for module in learn.bare_model.modules()]
        trainable = [(p, p.requires_grad) for p in learn.bare_model.parameters()]
        optimizers = [(opt, cpu_copy(opt.state_dict())) for opt in learn.opts]
        orders = [(generator, generator.get_state()) for generator in generators(learn.data.train_dl)]
        callbacks = []
        for callback in (each for each in learn.callbacks if hasattr(type(each), "load_state_dict")):
            with suppress(AttributeError):  # it makes its state at train begin
                callbacks.append((callback, copy.deepcopy(callback.state_dict())))
        try:
            with swapped(learn, epochs_seen=learn.epochs_seen, scalers=copy.deepcopy(learn.scalers)):
                yield
        finally:
            for owner, state in *weights, *optimizers, *callbacks:
                owner.load_state_dict(state)
            for module, training in layers:
                module.training = training
            for p, wanted in trainable:
                p.requires_grad = wanted
            for generator, state in orders:
                generator.set_state(state)

    def on_train_begin(self, **_: object) -> Changes:
        return {"skip_validate": True}

    def on_batch_begin(self, train: bool, **_: object) -> None:
        for opt in self.learn.opts if train else ():
            for group in opt.param_groups:
                group["lr"] = self.rates[self.done]

    def on_batch_end(self, train: bool, batch_loss: Any, **_: object) -> Changes:
        if not train or self.learn.gradients[0].window:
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
