"""How far a fit has come."""

from typing import TYPE_CHECKING, Any, Literal

from .state import State

if TYPE_CHECKING:
    from ..learner import Learner

Stage = Literal["start", "train", "valid", "epoch", "fit"]
"""What the end hooks are closing: a training or validation batch, an epoch, or the fit."""

LASTING_FLAGS = ("skip_validate", "stop_epoch", "stop_training")


class Position:
    """The counters in `state` move on only after the end hooks; what is saved from those hooks counts ahead."""

    def __init__(self, learn: "Learner", state: State) -> None:
        self.learn, self.state = learn, state
        self.first_epoch = learn.epochs_seen  # over all of the learner's fits
        self.stage: Stage = "start"
        self.already_finished = False  # this fit resumes from its last checkpoint
        self.interrupted_flags: list[str] | None = None  # of the epoch in whose middle this fit resumes

    @property
    def midway(self) -> bool:
        """Whether an epoch has begun and not ended."""
        return self.stage in ("train", "valid")

    def state_dict(self) -> dict[str, Any]:
        return {
            "after": self.stage,
            "seed": self.learn.seed,
            "first_epoch": self.first_epoch,
            "epoch": self.state.epoch + (self.stage == "epoch"),
            "iteration": self.state.iteration + (self.stage == "train"),
            "flags": [flag for flag in LASTING_FLAGS if getattr(self.state, flag)],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.learn.seed, self.first_epoch = saved["seed"], saved["first_epoch"]
        self.state.epoch, self.state.iteration = saved["epoch"], saved["iteration"]
        self.already_finished = saved["after"] == "fit"
        if saved["after"] == "train":
            self.interrupted_flags = saved["flags"]
        elif saved["after"] == "valid":
            self.interrupted_flags = [*saved["flags"], "stop_epoch"]  # its training pass is over
        else:
            self.state.stop_training = self.already_finished or "stop_training" in saved["flags"]
