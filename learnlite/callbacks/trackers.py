"""Callbacks that watch a score. They see its value over all ranks, so all ranks decide alike."""

import math
from typing import TYPE_CHECKING, Any, Literal

from ..base.output import say
from ..history.names import direction
from ..loop.callback import Callback, Changes
from ..loop.events import suggest
from ..loop.first_batch import require_score

if TYPE_CHECKING:
    from ..learner import Learner

Mode = Literal["auto", "min", "max"]


class Monitor:
    """A column of the table or a value logged in validation, and the best value that it has had."""

    def __init__(self, name: str, mode: Mode = "auto", min_delta: float = 0.0) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode must be 'auto', 'min' or 'max', not {mode!r}.")
        self.name, self.mode, self.min_delta = name, mode, min_delta
        self.sign = -1  # settled when a fit starts
        self.best: float | None = None

    def check(self, learn: "Learner") -> None:
        """Have the fit refuse a score that it will never have, as early as it can tell."""
        learn.current_run.monitored.add(self.name)
        if self.name != "train_loss" and learn.data.valid_dl is None:
            raise ValueError(f"Monitoring {self.name} needs a validation set. Add one, or use monitor='train_loss'.")

    def wants_higher(self, learn: "Learner") -> bool:
        """Whether higher is better. A guess could keep the worst epoch, so an unknown direction is refused."""
        if self.mode != "auto":
            return self.mode == "max"
        higher = direction({"higher_is_better": learn.recorder.higher_is_better}, self.name)
        if higher is None and self.name not in learn.recorder.names:
            raise ValueError(
                f"There is no score {self.name!r} to monitor so far. If a metric's dict or log will give it, pass "
                f'mode="min" or mode="max". {suggest(self.name, learn.recorder.names[1:-1])}'
            )
        if higher is None:
            raise ValueError(
                f"It is not known whether a higher {self.name} is better. "
                'Pass mode="min" or mode="max" to the callback that monitors it.'
            )
        return higher

    def read(self, learn: "Learner") -> float | None:
        """The value in the table's latest row, or None if that validation was skipped."""
        run, recorder = learn.current_run, learn.recorder
        if self.name != "train_loss" and run.scores is None:
            return None
        logged = {
            name: each.values[-1] for name, each in run.record.logged().items() if each.steps[-1] == run.state.iteration
        }
        scores = logged | dict(zip(recorder.names[1:-1], recorder.latest_row()[1:]))
        require_score(self.name, scores)
        if run.scores and self.name in run.scores and not run.scores[self.name].weight:
            raise ValueError(f"The model gives no loss in validation, so monitor a metric in place of {self.name}.")
        return float(scores[self.name])

    def improves(self, value: float) -> bool:
        """Whether `value` is the new best. NaN never is."""
        if math.isnan(value) or (self.best is not None and not self.sign * (value - self.best) > self.min_delta):
            return False
        self.best = value
        return True


class Tracker(Callback):
    """A callback that follows one score, and remembers its best value."""

    _in_lr_find = False

    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.waited = monitor, 0

    @property
    def best(self) -> float | None:
        """The best score of the latest fit."""
        return self.monitor.best

    def on_train_begin(self, **_: object) -> None:
        self.monitor.check(self.learn)
        self.monitor.sign = 1 if self.monitor.wants_higher(self.learn) else -1
        self.monitor.best, self.waited = None, 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.monitor.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.monitor.best, self.waited = state["best"], state["waited"]


class EarlyStopping(Tracker):
    """Stop once `monitor` has failed to improve by `min_delta` for more than `patience` validations in a row.

    `monitor` names a score or a logged value. `mode` is "min" or "max"; "auto" takes the score's known direction.
    """

    def __init__(
        self, monitor: str = "valid_loss", mode: Mode = "auto", min_delta: float = 0.0, patience: int = 0
    ) -> None:
        super().__init__(Monitor(monitor, mode, min_delta))
        self.patience = patience

    def on_report(self, **_: object) -> Changes:
        if (value := self.monitor.read(self.learn)) is not None:
            self.waited = 0 if self.monitor.improves(value) else self.waited + 1
        return {"stop_training": self.waited > self.patience}


class StopOnNaN(Callback):
    """Stop, before the update, when the loss over all ranks is NaN or infinite. On a GPU this waits for each loss."""

    _in_lr_find = False

    def on_backward_end(self, turn: int, iteration: int, **_: object) -> Changes:
        gradients = self.learn.optimizers[turn].gradients
        if math.isfinite(gradients.objective):
            return None
        if not self.learn.recorder.silent:
            say(f"Stopped at batch {iteration}: the loss is {float(gradients.objective)}.")
        return {"stop_training": True, "skip_validate": True}
