"""The three operations on a batch, which a `Step` puts in order: forward, backward and update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from ..data.batches import spread
from ..scores.losses import Mean, Sum
from ..scores.scoring import try_metrics
from .job import Job, swapped
from .steps import ComputeLoss

_PLAINLY = nullcontext()


class Compute(Job):
    """Works on the batch in `self.state`, and fires the events between its stages."""

    def forward(self, compute_loss: ComputeLoss | None = None, need_loss: bool = True) -> Mean | Sum:
        """Run the model and the loss."""
        state, compute_loss = self.state, compute_loss or self.first_loss
        if compute_loss:
            batch = self.batch_form((state.last_input, state.last_target)) if self.batch_form else state.last_input
            with self._computing():
                loss, *rest = self.replica.run(partial(self.read_loss, compute_loss, whole_forward=True), batch)
            if len(rest) not in (0, 2):
                raise ValueError("compute_loss must return the loss, or (loss, output, target).")
            state.last_output, state.last_target = rest or (None, state.last_target)
            self.events.fire("on_loss_begin")
        else:
            if not self.batch_form and (need_loss or len(spread(state.last_input)) > 2):
                raise ValueError("A batch must be a pair (x, y). For any other form, give Learner a compute_loss.")
            with self._computing():
                state.last_output = self.model(*spread(state.last_input))
            self.events.fire("on_loss_begin")
            if not need_loss:
                return Mean(None, None)
            with self._computing():
                loss = self.read_loss(self.loss_func, state.last_output, *spread(state.last_target))
        state.last_loss = loss.value
        return loss

    def backward(self, compute_loss: ComputeLoss | None = None) -> bool:
        """Compute the loss and add its gradients. True once they are complete, and ready for `update`."""
        state, first = self.state, self.state.batch_loss is None
        if first:
            self.given_target = state.last_target
        else:  # a closure or a later turn starts from the same batch
            state.last_target = self.given_target
        loss = self.forward(compute_loss)
        if first and not state.iteration and self.data.valid_dl is not None:
            try_metrics(self.metrics, state.last_output, state.last_target)
        self.events.fire("on_backward_begin")
        every = self.accumulate
        closes = every == 1 or (state.num_batch + 1) % every == 0 or self.shard(train=True).at_last_step()
        score = self.gradients[state.turn].add(loss, state, self.replica, closes)
        self.replica.share_buffers(statistics=False)
        if first:
            self.score, state.batch_loss = score, score.value
        if closes:
            self.events.fire("on_backward_end")
        if first:
            self.rate = self.gradients[0].opt.param_groups[-1].get("lr", torch.nan)
        return closes

    def update(self, closure: Callable[[], Any] | None = None) -> None:
        """Step the optimizer and clear its gradients, unless a flag says otherwise."""
        state, gradients = self.state, self.gradients[self.state.turn]
        state.skip_step = not gradients.apply(closure, state.skip_step or state.halted)
        self.events.fire("on_step_end")
        if state.skip_zero:
            gradients.keeping = True
        else:
            gradients.clear()

    def _computing(self) -> AbstractContextManager[object]:
        return self._specially() if self.amp_dtype or self.state.stand_in else _PLAINLY

    @contextmanager
    def _specially(self) -> Iterator[None]:
        # Autocast is left after each use: inside it, weights cast before an update would be stale.
        autocast = torch.autocast(self.world.device.type, self.amp_dtype) if self.amp_dtype else _PLAINLY
        with autocast, swapped(self.world, standing_in=self.state.stand_in):
            yield
