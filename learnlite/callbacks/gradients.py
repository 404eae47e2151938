"""Callbacks that shape the gradient."""

from contextlib import AbstractContextManager

from ..loop.callback import Callback
from ..loop.groups import parameters_of
from ..loop.logged import log


class Accumulate(Callback):
    """Update once every `n` batches, and at the epoch's end, as if they were one batch.

    Ranks exchange gradients once per update, and `on_backward_end` and `on_step_end` fire only then.
    """

    changes_training = True

    def __init__(self, n: int) -> None:
        if not isinstance(n, int) or n < 1:
            raise ValueError(f"Accumulate takes a whole number of batches, 1 or more; got {n!r}.")
        self.n = n

    def around(self, fitting: bool) -> AbstractContextManager[object]:
        return self.learn.optimizers.accumulating_over(self.n)


class ClipGrad(Callback):
    """Scale the gradients down before each update, so that their norm is at most `max_norm`.

    It logs the norm that they had as `grad_norm`; for a second optimizer as `grad_norm_2`, and so on.
    """

    _raises_flags = False
    changes_training = True

    def __init__(self, max_norm: float = 1.0, norm_type: float = 2.0) -> None:
        if not max_norm > 0:
            raise ValueError(f"ClipGrad needs a max_norm above 0; got {max_norm!r}.")
        self.max_norm, self.norm_type = max_norm, norm_type

    def on_backward_end(self, turn: int, **_: object) -> None:
        parameters = parameters_of(self.learn.opts[turn])
        norm = self.learn.current_run.strategy.clip_gradients(parameters, self.max_norm, self.norm_type)
        log(f"grad_norm_{turn + 1}" if turn else "grad_norm", norm)
