"""Learning-rate schedules. Each lasts for one fit, after which the optimizer has its settings back."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..loop.callback import Callback
from .trackers import Mode, Monitor


class _Scheduling(Callback):
    _raises_flags = _in_lr_find = False

    def on_train_begin(self, **_: object) -> None:
        for optimizer in self.learn.optimizers:
            optimizer.begin_schedule()

    def on_train_end(self, **_: object) -> None:
        for optimizer in self.learn.optimizers:
            optimizer.end_schedule()

    def _updates_per_epoch(self) -> int:
        batches = self.learn.current_run.loaders.train.n_steps
        if batches is None:
            raise ValueError("This schedule needs the number of steps. Give the dataset or sampler a __len__.")
        return math.ceil(batches / self.learn.optimizers.accumulate)


class Schedule(_Scheduling):
    """Runs any torch scheduler, `per="epoch"` or `per="step"`; skipped updates do not advance it.

    `scheduler(opt)` makes it for each optimizer: `Schedule(partial(StepLR, step_size=1, gamma=0.7))`.
    If that has a `total_steps` parameter, it gets the fit's number of epochs or updates.
    `ReduceLROnPlateau` follows the score named `monitor`, in the direction of `mode`.
    """

    def __init__(
        self,
        scheduler: Callable[..., Any],
        per: Literal["epoch", "step"] = "epoch",
        monitor: str = "valid_loss",
        mode: Mode = "auto",
    ) -> None:
        if not callable(scheduler):
            raise TypeError("Schedule takes a function of the optimizer, such as partial(StepLR, step_size=1).")
        if per not in ("epoch", "step"):
            raise ValueError(f"per must be 'epoch' or 'step', not {per!r}.")
        self.scheduler, self.per, self.monitor = scheduler, per, Monitor(monitor, mode)

    @property
    def takes_total_steps(self) -> bool:
        """Whether the scheduler is told the fit's length."""
        total = inspect.signature(self.scheduler).parameters.get("total_steps")
        return total is not None and total.default in (total.empty, None)

    def on_train_begin(self, **_: object) -> None:
        super().on_train_begin()
        options = {}
        if self.takes_total_steps:
            per_epoch = self._updates_per_epoch() if self.per == "step" else 1
            options["total_steps"] = self.learn.state.n_epochs * per_epoch
        self.schedulers = [self.scheduler(opt, **options) for opt in self.learn.opts]
        if isinstance(self.schedulers[0], ReduceLROnPlateau):
            if self.per == "step":
                raise ValueError("ReduceLROnPlateau follows an epoch's score; use per='epoch'.")
            self.monitor.check(self.learn)
            for scheduler in self.schedulers:
                self._direct(scheduler)

    def _direct(self, scheduler: ReduceLROnPlateau) -> None:
        """Its own mode stands if the user chose it; "min" is also what torch gives to whoever did not."""
        chosen = scheduler.mode == "max" or "mode" in getattr(self.scheduler, "keywords", ())
        if chosen and self.monitor.mode == "auto":
            return
        higher = self.monitor.wants_higher(self.learn)
        scheduler.mode = "max" if higher else "min"
        scheduler.best = scheduler.mode_worse = -math.inf if higher else math.inf

    def on_step_end(self, turn: int, skip_step: bool, **_: object) -> None:
        if self.per == "step" and not skip_step:
            self.schedulers[turn].step()

    def on_epoch_end(self, **_: object) -> None:
        if self.per != "epoch":
            return
        for scheduler in self.schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
            elif (score := self.monitor.read(self.learn)) is not None:
                scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for scheduler, saved in zip(self.schedulers, state["schedulers"]):
            scheduler.load_state_dict(saved)


class OneCycle(_Scheduling):
    """The schedule of `fit_one_cycle`: the curve of torch's `OneCycleLR`, peaking at the fit's rate.

    It follows the position in the fit, so it still ends on the last update after a resume on other ranks.
    """

    _order = -1  # before callbacks that read the rate

    def __init__(self, moms: tuple[float, float] | None, div_factor: float, pct_start: float, final_div: float) -> None:
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start is the share of the fit spent warming up, from 0 to 1; got {pct_start}.")
        self.moms, self.div_factor, self.pct_start, self.final_div = moms, div_factor, pct_start, final_div
        self.skipped = 0

    def on_train_begin(self, **_: object) -> None:
        super().on_train_begin()
        self._updates_per_epoch()

    def on_batch_begin(self, train: bool, epoch: int, n_epochs: int, num_batch: int, **_: object) -> None:
        if not train:
            return
        per_epoch = self._updates_per_epoch()
        done = epoch * per_epoch + num_batch // self.learn.optimizers.accumulate - self.skipped
        height, floor = self._curve(done, n_epochs * per_epoch)
        for optimizer in self.learn.optimizers:
            optimizer.begin_schedule()  # a callback may have added a group
            for index, group in enumerate(optimizer.opt.param_groups):
                base = optimizer.unscheduled[index]
                group["lr"] = base["lr"] * (floor + (1 - floor) * height)
                if self.moms:
                    momentum = self.moms[0] + (self.moms[1] - self.moms[0]) * height
                    if "betas" in group:
                        group["betas"] = (momentum, *group["betas"][1:])
                    elif base.get("momentum"):
                        group["momentum"] = momentum

    def _curve(self, done: int, total: int) -> tuple[float, float]:
        """The curve's height, from 0 to 1, and the share of the peak rate that height 0 stands for."""
        last, peak = total - 1, self.pct_start * total - 1
        step = min(last, done)
        if step < peak:
            from_peak, floor = 1 - step / peak, 1 / self.div_factor
        else:
            from_peak = (step - peak) / (last - peak) if last > peak else 0.0
            floor = 1 / self.final_div
        return (1 + math.cos(math.pi * from_peak)) / 2, floor

    def on_step_end(self, turn: int, skip_step: bool, **_: object) -> None:
        self.skipped += skip_step and turn == 0

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped = state["skipped"]
