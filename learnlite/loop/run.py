"""The training loop. It talks to a `World` and a `Replica`, and never asks how many ranks there are."""

from collections.abc import Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch

from ..base.randomness import derive_seed, seed_all
from ..data.batches import is_pair, to_device
from ..data.shard import Shard
from ..scores.scoring import Predictions, Score, Scorer
from .compute import Compute


class Loop(Compute):
    """Runs a `Job`: epochs of training and validation, or a single pass for scores or predictions."""

    def run_fit(self) -> None:
        """All epochs, between `on_train_begin` and `on_train_end`."""
        state, fire = self.state, self.events.fire
        try:
            fire("on_train_begin")
            never_validate = state.skip_validate or self.data.valid_dl is None
            while state.epoch < state.n_epochs and not state.stop_training:
                self.run_epoch(never_validate)
                state.epoch += 1
        except BaseException as error:
            cause = self.world.fail(error)
            self.events.fire_after(cause)
            if cause is error:
                raise
            raise cause from None
        fire("on_train_end")

    def run_epoch(self, never_validate: bool) -> None:
        """One training pass, then one validation pass."""
        state, fire = self.state, self.events.fire
        self.epochs_seen = self.first_epoch + state.epoch + 1
        state.stop_epoch = False
        self.begin_pass(train=True)
        fire("on_epoch_begin")
        for _ in self.batches(self.shard(train=True)):
            state.batch_loss = None
            self.current_step(self)
            state.last_loss = state.last_loss.detach()
        self.resume_at = 0
        for gradients in self.gradients:
            if gradients.window:  # a stop cut the accumulation short
                gradients.clear()

        self.validated = not (never_validate or state.skip_validate)
        state.stop_epoch = False
        self.replica.share_buffers(statistics=True)
        if self.validated:
            self.scores = self.run_validation(self.shard(train=False))
        else:
            self.scores = [Score() for _ in range(1 + len(self.metrics))]
        state.skip_validate = False
        state.last_metrics = [score.value for score in self.scores]
        fire("on_epoch_end")

    @torch.no_grad()
    def run_validation(self, shard: Shard) -> list[Score]:
        """The loss and the metrics over all ranks."""
        state, scorer = self.state, Scorer(self.metrics, self.world)
        self.begin_pass(train=False)
        for _ in self.batches(shard):
            loss = self.forward()
            if not state.stand_in:
                scorer.add(loss, state.last_output, state.last_target, state.n_items, shard.keys)
        return scorer.merge()

    @torch.no_grad()
    def run_prediction(self, shard: Shard) -> tuple[Any, Any]:
        """All ranks' outputs and targets."""
        state, predictions = self.state, Predictions()
        self.begin_pass(train=False)
        for _ in self.batches(shard):
            self.forward(need_loss=False)
            if not state.stand_in:
                predictions.add(state.last_output, state.last_target, state.n_items, shard.keys)
        return predictions.merge(self.world, once_each=True)

    def begin_pass(self, train: bool) -> None:
        """Set the model's mode, clear its carried state, and seed this rank's random streams."""
        self.state.train = train
        occasion = 0 if self.state.n_epochs else self.passes_done
        seed_all(derive_seed(self.seed, self.epochs_seen, occasion, train, self.world.rank))
        self.model.train(train)
        if callable(reset := getattr(self.replica.model, "reset", None)):
            reset()

    def batches(self, shard: Shard) -> Iterator[None]:
        """Put each batch into the state, and fire the events on either side of the caller's work."""
        state, fire, device = self.state, self.events.fire, self.world.device
        transforms, moves = self.data.transforms(state.train), device.type != "cpu"
        shard.start(max(0, self.epochs_seen - 1), self.resume_at if state.train else 0)
        state.num_batch, state.n_batches = shard.first_step, shard.n_steps
        steps = shard.steps()
        while not state.halted:
            asked = perf_counter()
            if (step := next(steps, None)) is None:
                return
            self.data_wait += perf_counter() - asked
            self.interrupt.held = True  # Ctrl-C must not land inside an update
            batch, state.n_items = step
            batch = to_device(batch, device) if moves else batch
            for transform in transforms:
                batch = transform(batch)
            self.batch_form = type(batch) if is_pair(batch) else None
            state.last_input, state.last_target = batch if self.batch_form else (batch, None)
            state.stand_in = not state.n_items
            state.skip_bwd = state.skip_step = state.skip_zero = False
            fire("on_batch_begin")
            if not state.halted:
                with self.replica.standing_in() if state.stand_in else nullcontext():
                    yield
                fire("on_batch_end")
                state.num_batch += 1
                state.iteration += state.train
            self.interrupt.release()
        self.interrupt.release()
