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

    def _updates_per_epoch(self) -> int | None:
        batches = self.learn.current_run.loaders.train.n_steps
        return None if batches is None else math.ceil(batches / self.learn.optimizers.accumulate)

    def _total_updates(self) -> int:
        state, per_epoch = self.learn.state, self._updates_per_epoch()
        limits = [] if state.n_steps is None else [state.n_steps]
        if state.n_epochs is not None and per_epoch is not None:
            limits.append(state.n_epochs * per_epoch)
        if not limits:
            raise ValueError(
                "This schedule needs the number of steps. Pass steps to the fit, or give the dataset a __len__."
            )
        return min(limits)


class Schedule(_Scheduling):
    """Runs any torch scheduler, `per="epoch"` or `per="step"`; skipped updates do not advance it.

    A fit by epochs takes "epoch" unless told otherwise, and a fit by steps must be told.
    `scheduler(opt)` makes it for each optimizer: `Schedule(partial(StepLR, step_size=1, gamma=0.7))`.
    If that has a `total_steps` parameter, it gets the fit's number of epochs or updates.
    `ReduceLROnPlateau` follows the score named `monitor` at each validation, in the direction of `mode`.
    """

    def __init__(
        self,
        scheduler: Callable[..., Any],
        per: Literal["epoch", "step"] | None = None,
        monitor: str = "valid_loss",
        mode: Mode = "auto",
    ) -> None:
        if not callable(scheduler):
            raise TypeError("Schedule takes a function of the optimizer, such as partial(StepLR, step_size=1).")
        if per not in ("epoch", "step", None):
            raise ValueError(f"per must be 'epoch' or 'step', not {per!r}.")
        self.scheduler, self.per, self.monitor = scheduler, per or "epoch", Monitor(monitor, mode)
        self._per_given = per is not None

    @property
    def takes_total_steps(self) -> bool:
        """Whether the scheduler is told the fit's length."""
        total = inspect.signature(self.scheduler).parameters.get("total_steps")
        return total is not None and total.default in (total.empty, None)

    def on_train_begin(self, **_: object) -> None:
        super().on_train_begin()
        options = {}
        if self.takes_total_steps:
            options["total_steps"] = self._total_updates() if self.per == "step" else self._total_epochs()
        self.schedulers = [self.scheduler(opt, **options) for opt in self.learn.opts]
        if self._follows_a_score:
            if self.per == "step":
                raise ValueError("ReduceLROnPlateau follows each validation's score; leave per out.")
            self.monitor.check(self.learn)
            for scheduler in self.schedulers:
                self._direct(scheduler)
        elif self.per == "epoch":
            self._total_epochs()
            if self.learn.state.n_steps is not None and not self._per_given:
                raise ValueError("In a fit by steps, say what the scheduler counts: pass per='step' or per='epoch'.")

    @property
    def _follows_a_score(self) -> bool:
        return isinstance(self.schedulers[0], ReduceLROnPlateau)

    def _total_epochs(self) -> int:
        """A fit by steps that may never see a second epoch is refused, as its rate would silently stand still."""
        state, per_epoch = self.learn.state, self._updates_per_epoch()
        if state.n_epochs is not None and (state.n_steps is None or per_epoch is None):
            return state.n_epochs
        if per_epoch is None or self._total_updates() <= per_epoch:
            raise ValueError(
                f"This Schedule moves on after each epoch, but a fit of {state.n_steps} steps may end in its first. "
                "Pass per='step' to Schedule; or, for a stream that does end, pass epochs to the fit."
            )
        return math.ceil(self._total_updates() / per_epoch)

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

    def on_report(self, **_: object) -> None:
        if self._follows_a_score and (score := self.monitor.read(self.learn)) is not None:
            for scheduler in self.schedulers:
                scheduler.step(score)

    def on_epoch_end(self, **_: object) -> None:
        if self.per == "epoch" and not self._follows_a_score:
            for scheduler in self.schedulers:
                scheduler.step()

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
        self._total_updates()

    def on_batch_begin(self, train: bool, epoch: int, num_batch: int, step: int, **_: object) -> None:
        if not train:
            return
        total, per_epoch = self._total_updates(), self._updates_per_epoch()
        if total != self.learn.state.n_steps and per_epoch is not None:  # the epochs end this fit
            step = epoch * per_epoch + num_batch // self.learn.optimizers.accumulate
        height, floor = self._curve(step - self.skipped, total)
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
