"""What hooks see of the loop, and what they may change."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..base.world import Number

SHARED_FLAGS = ("skip_step", "skip_zero", "skip_validate", "stop_epoch", "stop_training")
FLAGS = ("skip_bwd", *SHARED_FLAGS)
VALUES = ("last_input", "last_target", "last_output", "last_loss", "last_metrics")


class Kind(Enum):
    """What a run is for."""

    FIT = "fit"
    VALIDATE = "validate"
    PREDICT = "predict"


@dataclass
class State:
    """Where the loop is. Hooks receive these fields as keyword arguments."""

    kind: Kind
    n_epochs: int | None = 0  # None if only `n_steps` ends the fit
    n_steps: int | None = None
    validate_every: int | None = None  # steps; None validates after each epoch
    epoch: int = 0
    step: int = 0  # updates in this fit, the skipped ones too
    iteration: int = 0  # training batches finished in this fit
    num_batch: int = 0  # batches finished in this pass
    n_batches: int | None = None  # in this pass; None for a stream of unknown length
    train: bool = False
    valid_set: str = ""  # the name of the one being validated, if there are several
    turn: int = 0  # which optimizer is at work
    stand_in: bool = False  # this rank has run out of batches, and this one counts for nothing
    n_items: int = 0  # in this rank's batch
    last_input: Any = None
    last_target: Any = None
    last_output: Any = None
    last_loss: Any = None  # of this rank's batch
    batch_loss: Number | None = None  # over all ranks, once backward has run
    last_metrics: Any = None
    exception: BaseException | None = None
    skip_bwd: bool = False
    skip_step: bool = False
    skip_zero: bool = False
    skip_validate: bool = False
    stop_epoch: bool = False
    stop_training: bool = False

    @property
    def counts(self) -> bool:
        """Whether this rank's batch adds to the gradient."""
        return not (self.skip_bwd or self.stand_in)

    @property
    def out_of_steps(self) -> bool:
        """Whether the fit has made all the updates that it was asked for."""
        return self.n_steps is not None and self.step >= self.n_steps

    @property
    def halted(self) -> bool:
        """Whether the current pass must end. Only an explicit `stop_epoch` in a fit cuts a validation short."""
        if self.train:
            return self.stop_epoch or self.stop_training or self.out_of_steps
        return self.stop_epoch and not self.stop_training and self.kind is Kind.FIT


def start_of_fit(epochs: int | None, steps: int | None, validate_every: int | None) -> State:
    """The state before a fit with these arguments, which are checked."""
    if epochs is None and steps is None:
        raise ValueError("Say how long to train, as in fit(3) for three epochs, or fit(steps=1000).")
    return State(
        Kind.FIT, _whole("epochs", epochs, 0), _whole("steps", steps, 0), _whole("validate_every", validate_every, 1)
    )


def _whole(name: str, value: int | None, least: int) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)
