"""How far a fit has come."""

from typing import TYPE_CHECKING, Any, Literal

from .state import State

if TYPE_CHECKING:
    from ..learner import Learner

Stage = Literal["start", "train", "pause", "valid", "epoch", "fit"]
"""What the end hooks are closing: a training batch, a validation in or after a training pass, an epoch, or the fit."""

LASTING_FLAGS = ("skip_validate", "stop_epoch", "stop_training")


class Position:
    """The counters in `state` move on only after the end hooks; what is saved from those hooks counts ahead."""

    def __init__(self, learn: "Learner", state: State) -> None:
        self.learn, self.state = learn, state
        self.first_epoch = learn.epochs_seen  # over all of the learner's fits
        self.stage: Stage = "start"
        self.reported_step: int | None = None  # of the table's latest row
        self.already_finished = False  # this fit resumes from its last checkpoint
        self.interrupted_flags: list[str] | None = None  # of the epoch in whose middle this fit resumes
        self._step_at_epoch_start: int | None = None

    @property
    def midway(self) -> bool:
        """Whether an epoch has begun and not ended."""
        return self.stage in ("train", "pause", "valid")

    @property
    def has_an_epoch_left(self) -> bool:
        """Between epochs. One that a checkpoint interrupted must be closed, even if it has no step left."""
        return self.interrupted_flags is not None or not self._ends_before(self.state.epoch)

    def _ends_before(self, epoch: int) -> bool:
        state = self.state
        return state.stop_training or state.out_of_steps or (state.n_epochs is not None and epoch >= state.n_epochs)

    @property
    def interval_is_over(self) -> bool:
        """Whether `validate_every` asks for a validation now."""
        step, every = self.state.step, self.state.validate_every
        return every is not None and step % every == 0 and step not in (0, self.reported_step)

    @property
    def last_row_is_missing(self) -> bool:
        """Whether this epoch ends the fit, with updates that no validation has seen."""
        return self._ends_before(self.state.epoch + 1) and self.state.step != self.reported_step

    def require_progress(self, resumed: bool) -> None:
        """As an epoch begins: a fit that only steps can end must not go round without making any."""
        if self.state.n_epochs is None and self.state.step == self._step_at_epoch_start:
            raise RuntimeError(
                f"Epoch {self.state.epoch - 1} made no update, so this fit might never reach steps="
                f"{self.state.n_steps}. If a callback skips epochs on purpose, pass epochs too."
            )
        self._step_at_epoch_start = None if resumed else self.state.step

    def state_dict(self) -> dict[str, Any]:
        return {
            "after": self.stage,
            "seed": self.learn.seed,
            "first_epoch": self.first_epoch,
            "epoch": self.state.epoch + (self.stage == "epoch"),
            "iteration": self.state.iteration + (self.stage == "train"),
            "step": self.state.step,
            "reported_step": self.reported_step,
            "passes_done": self.learn.bookkeeping.passes_done,
            "flags": [flag for flag in LASTING_FLAGS if getattr(self.state, flag)],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.learn.seed, self.first_epoch = saved["seed"], saved["first_epoch"]
        self.state.epoch, self.state.iteration = saved["epoch"], saved["iteration"]
        # A file of format 1 or 2 may lack the next three.
        self.state.step = saved.get("step", saved["iteration"])
        self.reported_step = saved.get("reported_step", self.state.step)
        self.learn.bookkeeping.passes_done = saved.get("passes_done", 0)
        self.already_finished = saved["after"] == "fit"
        if saved["after"] in ("train", "pause"):
            self.interrupted_flags = saved["flags"]
        elif saved["after"] == "valid":
            self.interrupted_flags = [*saved["flags"], "stop_epoch"]  # its training pass is over
        else:
            self.state.stop_training = self.already_finished or "stop_training" in saved["flags"]
