"""The training loop. It talks to a `World` and a `Strategy`, and never asks how many ranks there are."""

import math
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from ..base.device import using
from ..base.randomness import derive_seed, private_random_state, seed_all
from ..base.signals import Interrupt, handling
from ..base.swapping import swapped
from ..data.batches import is_pair, spread, to_device
from ..data.shard import Shard
from ..scores.columns import Columns
from ..scores.merging.evaluation import Evaluation
from ..scores.merging.merger import Merger
from ..scores.scoring import Score, require_same_metrics
from .callback import Callback
from .carried import carried_state, reset_carried_state, set_carried_state
from .evaluation import validate
from .events import Events
from .first_batch import check_first_batch
from .loaders import Loaders
from .logged import Logbook
from .losses import Losses
from .parts import States, load_parts, modes_kept, parts_of, undone
from .pause import training_paused
from .per_rank import require_linear_change
from .position import Position
from .record import Record
from .state import Kind, State
from .steps import ComputeLoss, Step, choose_step, first_loss
from .strategy import Strategy

if TYPE_CHECKING:
    from ..learner import Learner

NO_PAIR = "A batch must be a pair (x, y). For any other form, give Learner a compute_loss."


class Run:
    """One fit, `validate` or `get_preds`. `outer` is the run from whose hook this one was started."""

    def __init__(self, strategy: Strategy, callbacks: Sequence[Callback], state: State, outer: "Run | None") -> None:
        learn: Learner = strategy.learn
        self.learn, self.strategy, self.state, self.outer = learn, strategy, state, outer
        self.world, self.optimizers = strategy.world, learn.optimizers
        self.events: Events = Events(callbacks, state, strategy, outer.events if outer else None)
        self.exits = ExitStack()  # unwinds when the run ends
        self.position = Position(learn, state)
        self.loaders = Loaders(learn, self.position, self.exits)
        self.record = Record(self.world.rank)
        self.logbook = Logbook(self.record, state, self.world)
        self.interrupt = Interrupt()
        self.losses = Losses(self)
        self.checkpoint_folders: list[Path] = []  # this fit's, then any that it goes on from
        self.saved: States = {}  # what `resume` has left to restore after `on_train_begin`
        self.paused: States = {}  # what a training pass will go on from, while it waits for a validation
        self.validating = True  # False if a hook has turned it off for the whole fit
        self.batch_form: type | None = None  # list or tuple if the batch is a pair (x, y)
        self.given_target: Any = None  # before `compute_loss` returned another
        self.batch_score = Score()
        self.batch_rate = math.nan
        self.columns = Columns(learn)
        self.monitored: set[str] = set()  # the scores that callbacks will read
        self.scores: dict[str, Score] | None = None  # of the latest validation; None if it was skipped
        self.data_wait: float = 0.0

    @contextmanager
    def active(self) -> Iterator[None]:
        """Hold what the run needs, and put all of it back after an error or Ctrl-C too."""
        model, fitting = self.strategy.model, self.state.kind is Kind.FIT
        with self.exits:
            hold = self.exits.enter_context
            hold(using([self.world.device]))
            if not fitting:
                hold(modes_kept(self.learn.model))
            if self.outer:  # the fit goes on afterwards, from the hidden state that it had
                self.exits.callback(set_carried_state, model, carried_state(model))
                self.strategy.share_buffers(statistics=True)
            else:
                for callback in self.events.callbacks:
                    hold(callback.around(fitting))
                self.strategy.place()
                hold(self.strategy.working())
            hold(self.optimizers.evaluating())
            hold(self.world.as_current())
            hold(self.logbook.as_current())
            hold(private_random_state())
            hold(handling(signal.SIGINT, self.interrupt))
            yield

    def resume(self, saved: States) -> None:
        """Go on from a checkpoint's states. Call this before the fit, from a callback's `around`."""
        load_parts([part for part in parts_of(self) if part.bookkeeping], saved)
        self.saved = saved

    def fit(self) -> None:
        """All epochs."""
        state = self.state
        self.exits.enter_context(self.optimizers.training())
        step = choose_step(self.learn)
        require_same_metrics(self.columns, self.world)
        self.loaders.open_all()
        state.n_batches = self.loaders.train.n_steps
        state.last_metrics = [math.nan] * len(self.columns.of_fit())
        with self.events.span("train"):
            self.validating = not state.skip_validate
            self._restore()
            while self.position.has_an_epoch_left:
                self.epoch(step)
                state.epoch += 1
            self.position.stage = "fit"
            self.flush()
        self.flush()  # what the last hooks have logged

    def epoch(self, step: Step) -> None:
        """One training pass, and its validations."""
        state, position = self.state, self.position
        self._begin_epoch()
        self.loaders.open_all()  # a callback may have replaced one
        position.stage = "train"
        in_train_mode = nullcontext() if state.halted else self.optimizers.training_pass()
        with in_train_mode:
            self.run_pass(self.loaders.train, partial(self._train_on_batch, step), self.loaders.resume_at)
        self.loaders.resume_at = 0
        self.optimizers.drop_unfinished_update()

        position.stage = "valid"
        state.stop_epoch = False
        self.strategy.leave_training()
        if state.validate_every is None or position.interval_is_over or position.last_row_is_missing:
            self.report()
        position.stage = "epoch"
        self.events.fire("on_epoch_end")
        if position.last_row_is_missing:  # a hook has just stopped the fit
            self.report()

    def report(self) -> None:
        """Validate, for a new row of the table."""
        state = self.state
        if self.validating and not state.skip_validate and (shards := self.loaders.valid):
            validate(self, shards)
        else:
            self.scores = None
            state.last_metrics = [math.nan] * len(self.columns.of_fit())
        state.skip_validate = False
        self.position.reported_step = state.step
        self.logbook.merge()
        self.events.fire("on_report")
        self.flush()

    def flush(self) -> None:
        """Complete the record up to here, and let the callbacks write it out. All ranks call this together."""
        self.logbook.merge()
        self.events.fire("on_flush")

    def run_pass(self, shard: Shard, work: Callable[[], None], start: int = 0) -> None:
        """Put each batch into the state, and do `work` on it between the batch events."""
        state, fire = self.state, self.events.fire
        self.losses.shard = shard
        transforms = self.learn.data.transforms(state.train)
        shard.start(max(0, self.learn.epochs_seen - 1), start)
        state.num_batch, state.n_batches = shard.first_step, shard.n_steps
        batches = shard.steps()
        while not state.halted:
            # After an epoch's last batch, `epoch` validates.
            if state.train and self.position.interval_is_over and not shard.at_last_step():
                with training_paused(self):
                    self.report()
                continue
            asked = perf_counter()
            if (loaded := next(batches, None)) is None:
                return
            self.data_wait += perf_counter() - asked
            self.interrupt.held = True  # Ctrl-C must not land inside an update
            self._take_batch(*loaded, transforms)
            self.logbook.begin_batch()
            fire("on_batch_begin")
            if not state.halted:
                if shard.anyone_idle:
                    with self.strategy.uneven_step():
                        work()
                else:
                    work()
                fire("on_batch_end")
                state.num_batch += 1
                state.iteration += state.train
            self.logbook.in_batch = False
            if state.train and self.logbook.is_flush_due():
                self.flush()
            self.interrupt.release()

    def forward(self, compute_loss: ComputeLoss | None = None) -> tuple[Merger, Evaluation]:
        """Run the model and the loss."""
        state, losses = self.state, self.losses
        compute_loss = compute_loss or first_loss(self.learn)
        if compute_loss is None and not self.batch_form:
            raise ValueError(NO_PAIR)
        if model_and_loss := compute_loss or losses.with_model():
            merger = losses.merger(model_and_loss, of_batch=True)
            with self.computing():
                loss = merger.call(losses.whole_batch())  # model_and_loss(model, batch)
            if compute_loss:
                self.take_outputs(loss.rest)
        else:
            self.run_model()
            merger = losses.merger(losses.loss_func, of_batch=False)
            with self.computing():
                loss = merger.call(losses.outputs())  # loss_func(output, target)
        state.last_loss = loss.value
        return merger, loss

    def backward(self, compute_loss: ComputeLoss | None = None) -> bool:
        """Compute the loss and add its gradients. True once they are complete, and ready for `update`."""
        state, first = self.state, self.state.batch_loss is None
        if first:
            self.given_target = state.last_target
        else:  # a closure or a later turn starts from the same batch
            state.last_target = self.given_target
        merger, loss = self.forward(compute_loss)
        self.logbook.seal()
        if first and not state.iteration:
            check_first_batch(self, loss)
        if self.events.hooks["on_backward_begin"]:
            state.last_loss = state.last_loss.clone()  # a change in place must be told apart from the loss itself
        self.events.fire("on_backward_begin")
        if state.last_loss is not loss.value:
            require_linear_change(self, loss, merger)
        complete = self.optimizers.is_update_due(state.num_batch) or self.loaders.train.at_last_step()
        score = self.optimizers[state.turn].gradients.add(merger, loss, state, self.strategy, complete)
        self.logbook.add_all(loss.entries)
        self.strategy.share_buffers(statistics=False)
        if first:
            self.batch_score, state.batch_loss = score, score.value
        if complete:
            self.events.fire("on_backward_end")
        if first:
            self.batch_rate = self.optimizers[0].opt.param_groups[-1].get("lr", math.nan)
        return complete

    def update(self, closure: Callable[[], object] | None = None) -> None:
        """Step the optimizer and clear its gradients, unless a flag says otherwise."""
        state, optimizer = self.state, self.optimizers[self.state.turn]
        state.skip_step = optimizer.gradients.overflowed() or state.skip_step or state.halted
        if not state.skip_step:
            self.strategy.update(optimizer, closure)
        self.events.fire("on_step_end")
        if state.skip_zero:
            optimizer.gradients.keeping = True
        else:
            optimizer.gradients.clear()

    def run_model(self) -> None:
        """Call the model on the batch's input."""
        with self.computing():
            self.state.last_output = self.learn.model(*spread(self.state.last_input))
        self.events.fire("on_loss_begin")

    def take_outputs(self, returned: Sequence[Any]) -> None:
        """Put into the state what a `compute_loss` has returned after its loss."""
        if len(returned) not in (0, 2):
            raise ValueError("compute_loss must return the loss, or (loss, output, target).")
        self.state.last_output, self.state.last_target = returned or (None, self.state.last_target)
        self.events.fire("on_loss_begin")

    def begin_pass(self, train: bool) -> None:
        """Set the model's mode, clear its carried state, and seed this rank's generators."""
        learn = self.learn
        self.state.train = train
        occasion = 0 if self.state.kind is Kind.FIT else learn.bookkeeping.passes_done
        seed_all(derive_seed(learn.seed, learn.epochs_seen, occasion, train, self.world.rank))
        learn.model.train(train)
        reset_carried_state(learn.model)

    def computing(self) -> AbstractContextManager[object]:
        """Held around each call of the model or the loss."""
        plain = not (self.learn.amp_dtype or self.state.stand_in)
        return self.strategy.forward_pass() if plain else self._autocast_and_stand_in()

    def _train_on_batch(self, step: Step) -> None:
        self.state.batch_loss = None
        step(self)
        if not self.optimizers.accumulating:
            self.state.step += 1
        self.state.last_loss = self.state.last_loss.detach()

    def _take_batch(self, batch: Any, n_items: int, transforms: list[Callable[[Any], Any]]) -> None:
        state = self.state
        if self.world.device.type != "cpu":
            batch = to_device(batch, self.world.device)
        for transform in transforms:
            batch = transform(batch)
        self.batch_form = type(batch) if is_pair(batch) else None
        state.last_input, state.last_target = batch if self.batch_form else (batch, None)
        state.n_items, state.stand_in = n_items, n_items == 0
        state.skip_bwd = state.skip_step = state.skip_zero = False

    def _begin_epoch(self) -> None:
        """An epoch that a checkpoint interrupted begins a second time, which must leave no trace."""
        flags, self.position.interrupted_flags = self.position.interrupted_flags, None
        self.learn.epochs_seen = self.position.first_epoch + self.state.epoch + 1
        self.state.stop_epoch = False
        self.position.require_progress(resumed=flags is not None)
        without_trace = nullcontext() if flags is None else undone(self)
        with without_trace:
            self.begin_pass(train=True)
            self.events.fire("on_epoch_begin")
        if flags is not None:
            self.logbook.entries.clear()
            for flag in flags:
                setattr(self.state, flag, True)

    def _restore(self) -> None:
        """Callbacks make their state in `on_train_begin`, so most of a checkpoint is loaded after it."""
        saved, self.saved = self.saved, {}
        if saved:
            self.logbook.entries.clear()  # the first try has logged them
            # These two stand if the number of ranks has changed, and this rank has no state of its own.
            reset_carried_state(self.strategy.model)
            seed_all(derive_seed(self.learn.seed, self.state.iteration, self.world.rank))
            load_parts([part for part in parts_of(self) if not part.bookkeeping], saved)

    @contextmanager
    def _autocast_and_stand_in(self) -> Iterator[None]:
        # Autocast is left after each use: inside it, weights cast before an update would be stale.
        dtype = self.learn.amp_dtype
        autocast = torch.autocast(self.world.device.type, dtype) if dtype else nullcontext()
        with autocast, swapped(self.world, "standing_in", self.state.stand_in), self.strategy.forward_pass():
            yield
