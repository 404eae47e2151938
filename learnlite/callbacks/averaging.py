"""`EMA`: a moving average of the weights, which takes their place in the model for validation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..base.fingerprint import fingerprint
from ..base.sharded import placed_like
from ..loop.callback import Callback
from ..loop.groups import parameters_of
from ..loop.state import State

STATISTICS = ("running_mean", "running_var")
"""The buffers that are averaged. Others hold masks, counters or queues, whose average would mean nothing."""


class EMA(Callback):
    """Keep an exponential moving average of the weights, as torch's `AveragedModel` does, after each update.

    Validation, `validate`, `get_preds` and `SaveBest` use it. Otherwise the model has its training weights.
    """

    _order = 90  # after callbacks that clip or mask the weights, and before `Checkpoint`
    _raises_flags = _in_lr_find = False
    changes_training = True

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay < 1:
            raise ValueError(f"EMA needs a decay of 0 or more and below 1, such as 0.999; got {decay!r}.")
        self.decay = decay
        self._training_weights: dict[str, Tensor] | None = None  # while the model holds the average
        self._validation: State | None = None  # the one for which it does
        self._averages: dict[str, Tensor] = {}  # of what has been trainable at some update
        self.reset()

    def reset(self) -> None:
        """Forget the average. The next update starts a new one."""
        self._averages.clear()  # in place, as the dict that a rank was sent also goes back to its caller
        self._started: list[int] = []  # the turns that have updated
        self._left: dict[str, str] = {}  # fingerprints of the weights at the end of the latest fit

    @contextmanager
    def applied(self, averaged: bool = True) -> Iterator[None]:
        """Give the model the averaged weights for the length of a block; with False, its training weights."""
        if self._averages and not self.learn.at_work:
            self._reset_if_weights_changed()
        before = self._training_weights is not None
        try:
            self._switch(averaged)
            yield
        finally:
            self._switch(before)

    @contextmanager
    def around(self, fitting: bool) -> Iterator[None]:
        if ema_among(self.learn.current_run.events.callbacks) is not self:
            raise ValueError("There are two EMAs among the callbacks, and validation can use only one. Remove one.")
        if fitting and self._training_weights is not None:
            raise RuntimeError("A fit cannot start inside ema.applied(). Save the average, and load it to train on it.")
        self._reset_if_weights_changed()
        try:
            yield
        finally:
            if fitting:
                with suppress(RuntimeError):  # after a device error, no tensor can be read
                    self._left = self._fingerprints()

    def on_backward_end(self, **_: object) -> None:
        for name, weight in self._weights().items():
            if name not in self._averages and (weight.requires_grad or name.endswith(STATISTICS)):
                # In half precision, a step of a thousandth would be rounded away.
                self._averages[name] = weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)

    def on_step_end(self, turn: int, skip_step: bool, **_: object) -> None:
        if skip_step:
            return
        update = get_ema_multi_avg_fn(self.decay if turn in self._started else 0.0)
        self._started = sorted({*self._started, turn})
        turn_of: dict[Tensor, int] = {p: i for i, opt in enumerate(self.learn.opts) for p in parameters_of(opt)}
        alike: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # one kernel serves each list
        for name, weight in self._weights().items():
            if name in self._averages and turn_of.get(weight, 0) == turn:
                average = self._averages[name] = placed_like(self._averages[name], weight)
                if average.dtype == weight.dtype:
                    alike[type(weight), weight.dtype].append((average, weight))
                else:  # one at a time, to need little memory
                    update([average], [weight.detach().to(average.dtype)], None)
        for pairs in alike.values():
            update(*zip(*pairs), None)

    def on_validate_begin(self, **_: object) -> None:
        if self._training_weights is None:
            self._validation = self.learn.state
            self._switch(averaged=True)
            self.learn.current_run.strategy.share_buffers(statistics=True)  # each rank has averaged its own

    def on_validate_end(self, **_: object) -> None:
        if self._validation is self.learn.state:
            self._validation = None
            self._switch(averaged=False)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "started": self._started}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages, self._started = dict(state["averages"]), list(state["started"])

    def _weights(self) -> dict[str, Tensor]:
        """Looked up at each use, since a strategy or a move to another device may have replaced the tensors."""
        model = self.learn.bare_model
        return {**dict(model.named_parameters()), **dict(model.named_buffers())}

    def _switch(self, averaged: bool) -> None:
        """Values are copied, so the optimizer, the wrapper and any graph keep the tensors that they know."""
        if averaged == (self._training_weights is not None):
            return
        weights = self._weights() if self._averages or self._training_weights else {}
        if averaged:
            self._training_weights = {name: weights[name].detach().clone() for name in self._averages}
            incoming = self._averages
        else:
            incoming, self._training_weights = self._training_weights or {}, None
        for name, values in incoming.items():
            weights[name].data.copy_(values)

    def _reset_if_weights_changed(self) -> None:
        """Weights that were loaded or trained since the latest fit must not be hidden by an average of older ones."""
        if self._training_weights is None and self._left != self._fingerprints():
            self.reset()

    def _fingerprints(self) -> dict[str, str]:
        return {name: fingerprint(p) for name, p in self.learn.bare_model.named_parameters() if name in self._averages}


def ema_among(callbacks: Sequence[Callback]) -> EMA:
    """The first `EMA`, or else an empty one, which changes nothing."""
    return next((each for each in callbacks if isinstance(each, EMA)), None) or EMA()
