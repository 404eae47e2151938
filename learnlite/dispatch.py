"""From a call of the learner to a `Run`: which callbacks it has, where it takes place, and with which strategy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fastcore.basics import listify

from .base.swapping import swapped
from .base.world import World
from .callbacks.progress import PassProgress, Progress
from .callbacks.recorder import Recorder
from .checkpoint.callback import Checkpoint
from .checkpoint.frozen import note_initial_weights
from .data.bunch import Loader, Loaders, named_loaders
from .distributed.trainer import DistributedTrainer, Trainer, trainer_among
from .loop import evaluation
from .loop.callback import Callback
from .loop.events import check_callback
from .loop.groups import LearningRate
from .loop.run import Run
from .loop.state import Kind, State
from .loop.steps import Forward, require_loss
from .loop.strategy import Strategy
from .workers.learners import run_learner_on_workers, unpark_learner

if TYPE_CHECKING:
    from .learner import Learner

T = TypeVar("T")
Callbacks = Sequence[Callback] | Callback | None


def fit_callbacks(learn: "Learner", extra: Callbacks, progress: Progress) -> list[Callback]:
    """All callbacks of a fit. This refuses one that cannot start."""
    if learn.at_work:
        raise RuntimeError("A fit cannot start inside another; callbacks may call validate and get_preds.")
    require_loss(learn)
    if not any(p.requires_grad for p in learn.model.parameters()):
        raise ValueError("The model has no trainable parameters. If it is frozen, call learn.unfreeze().")
    return [Recorder(learn), progress, *learn.callbacks, *(fn(learn) for fn in learn.callback_fns), *listify(extra)]


def attached(learn: "Learner") -> Sequence[Callback]:
    """The current run's callbacks, or between runs the learner's own."""
    return learn.current_run.events.callbacks if learn.at_work else learn.callbacks


def fit(learn: "Learner", state: State, lr: LearningRate, wd: float | None, callbacks: list[Callback]) -> None:
    """Train from `state`."""

    def work(callbacks: list[Callback]) -> None:
        with _new_run(learn, state, callbacks) as run:
            note_initial_weights(run.strategy)
            learn.optimizers.configure(lr, wd)
            run.strategy.bind_optimizers()
            with run.active():
                run.fit()

    _dispatch(learn, work, callbacks)


def validate(learn: "Learner", dl: Loaders | None, local: bool) -> list[float]:
    """The scores of each loader."""
    loaders = _required(dl)

    def scores(run: Run) -> list[float]:
        return evaluation.validate(run, {name: run.loaders.open(loader) for name, loader in loaders.items()})

    return _evaluate(learn, Kind.VALIDATE, scores, local)


def predict(learn: "Learner", dl: Loader | None, forward: Forward | None, local: bool) -> tuple[Any, Any]:
    """The outputs and targets of a loader."""
    (loader,) = _required(dl).values()
    on_all_ranks = not _ranks_to_start(learn, learn.callbacks)  # of those, only rank 0's result comes back

    def outputs(run: Run) -> tuple[Any, Any]:
        return evaluation.predict(run, run.loaders.open(loader, keep_all=True), forward, on_all_ranks)

    return _evaluate(learn, Kind.PREDICT, outputs, local)


def _required(dl: Loaders | None) -> dict[str, Loader]:
    if not (loaders := named_loaders(dl, "dl")):
        raise ValueError("There is no validation loader. Pass a loader as dl, or give the DataBunch one.")
    return loaders


def _evaluate(learn: "Learner", kind: Kind, read: Callable[[Run], T], local: bool) -> T:
    def work(callbacks: list[Callback]) -> T:
        with _new_run(learn, State(kind), callbacks, local) as run, run.active():
            return read(run)

    learn.bookkeeping.passes_done += 1
    # These keep the books of a fit, of which this pass is no part.
    callbacks = [each for each in attached(learn) if not isinstance(each, Recorder | Progress | Checkpoint)]
    if not learn.at_work and not learn.silent:
        callbacks.append(PassProgress())
    if local:
        callbacks = [each for each in callbacks if not isinstance(each, Trainer)]
    return _dispatch(learn, work, callbacks)


def _dispatch(learn: "Learner", work: Callable[[list[Callback]], T], callbacks: list[Callback]) -> T:
    """The one place that decides where work runs: in this process, or on ranks started for it."""
    for callback in callbacks:
        check_callback(callback)
        callback.learn = learn
    callbacks = sorted(callbacks, key=lambda each: each._order)
    trainer = trainer_among(callbacks)
    if isinstance(trainer, DistributedTrainer) and (gpus := _ranks_to_start(learn, callbacks)):
        return run_learner_on_workers(learn, callbacks, partial(work, callbacks), gpus, trainer.timeout)
    if not learn.at_work:
        unpark_learner(learn, callbacks, learn.device)
    return work(callbacks)


def _ranks_to_start(learn: "Learner", callbacks: Sequence[Callback]) -> list[int | None]:
    trainer = trainer_among(callbacks)
    return trainer.ranks_to_start() if isinstance(trainer, DistributedTrainer) and not learn.at_work else []


@contextmanager
def _new_run(learn: "Learner", state: State, callbacks: list[Callback], local: bool = False) -> Iterator[Run]:
    """Choose the strategy, and make a run on it the current one for the length of a block."""
    outer, trainer = learn._run, trainer_among(callbacks)
    with ExitStack() as stack:
        if outer and not local:
            strategy = outer.strategy
        elif trainer:
            strategy = stack.enter_context(trainer.strategy(state))
        else:
            strategy = outer.strategy.for_one_rank() if outer else Strategy(learn, World(learn.device))
            stack.enter_context(swapped(learn, "model", outer.strategy.current_model() if outer else learn.model))
        run = Run(strategy, callbacks, state, outer)
        stack.enter_context(swapped(learn, "_run", run))
        yield run
