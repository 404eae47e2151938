"""Callbacks, the state that they see, and the table that calls them."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

from fastcore.basics import camel2snake

from ..base.world import Number, World

EVENTS = (
    "on_train_begin",
    "on_epoch_begin",
    "on_batch_begin",
    "on_loss_begin",
    "on_backward_begin",
    "on_backward_end",
    "on_step_end",
    "on_batch_end",
    "on_epoch_end",
    "on_train_end",
)
SHARED_FLAGS = ("skip_step", "skip_zero", "skip_validate", "stop_epoch", "stop_training")
FLAGS = ("skip_bwd", *SHARED_FLAGS)
VALUES = ("last_input", "last_target", "last_output", "last_loss", "last_metrics")

Changes = Mapping[str, Any] | None
"""What a hook returns: nothing, or new `last_*` values and flags."""


@dataclass
class State:
    """Where the loop is. Hooks receive these fields as keyword arguments."""

    n_epochs: int = 0
    epoch: int = 0
    iteration: int = 0  # training batches finished in this fit
    num_batch: int = 0  # batches finished in this pass
    n_batches: int | None = None  # in this pass; None for a stream of unknown length
    train: bool = False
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
    def halted(self) -> bool:
        """Whether the current pass must end. Only an explicit `stop_epoch` in a fit cuts a validation short."""
        if self.train:
            return self.stop_epoch or self.stop_training
        return self.stop_epoch and not self.stop_training and self.n_epochs > 0


class Callback:
    """Subclass this and define `on_*` hooks, which run by ascending `_order`.

    A hook names the parts of the loop's state that it needs, and may return a dict of changes:

        def on_epoch_end(self, last_metrics, **_):
            return {"stop_training": last_metrics[0] < 0.1}

    A flag raised on one rank is followed by all. `self.learn` is the learner, once attached.
    """

    _order = 0
    _raises_flags = True  # False spares the ranks an agreement after this callback's hooks
    _in_lr_find = True
    learn: Any

    def around(self, fitting: bool) -> AbstractContextManager[object]:
        """A context held around a whole fit, or around `validate` or `get_preds`."""
        return nullcontext()

    # The hooks exist so that `super().on_…()` works; the loop leaves these empty ones out.
    def _ignore(self, *args: Any, **state: Any) -> Changes:
        return None

    on_train_begin = on_epoch_begin = on_batch_begin = on_loss_begin = on_backward_begin = _ignore
    on_backward_end = on_step_end = on_batch_end = on_epoch_end = on_train_end = _ignore


class LearnerCallback(Callback):
    """A callback that reads missing attributes from its learner: `self.model`, `self.data`, ….

    The learner keeps it under its class name in snake case.
    """

    def __init__(self, learn: Any) -> None:
        self.learn = learn
        name = camel2snake(type(self).__name__)
        if not hasattr(type(learn), name) and isinstance(getattr(learn, name, self), Callback):
            setattr(learn, name, self)

    def __getattr__(self, name: str) -> Any:
        if name == "learn" or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.learn, name)


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an error message about the unknown `name`."""
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."


def check_callback(callback: object) -> None:
    """Refuse what is no callback, and hooks that would never be called."""
    if not isinstance(callback, Callback):
        raise TypeError(
            f"{callback!r} is not a Callback instance. Subclass Callback and pass an instance; "
            "a class or function that takes the learner belongs in callback_fns."
        )
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in EVENTS and callable(getattr(type(callback), name)):
            raise ValueError(f"{type(callback).__name__}.{name} is not an event. {suggest(name, EVENTS)}")
    for event in EVENTS:
        _bind(callback, event)


def _bind(callback: Callback, event: str) -> Callable[..., Changes] | None:
    hook = getattr(callback, event)
    if getattr(hook, "__func__", None) is Callback._ignore:
        return None
    known = [field.name for field in fields(State)]
    parameters = inspect.signature(hook).parameters.values()
    for p in parameters:
        if p.name not in known and p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            raise ValueError(f"{type(callback).__name__}.{event} asks for {p.name!r}. {suggest(p.name, known)}")
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return hook
    wanted = [p.name for p in parameters if p.name in known]
    return lambda **state: hook(**{name: state[name] for name in wanted})


class Events:
    """Calls the hooks, applies their changes, and has the ranks agree on the flags."""

    def __init__(
        self, callbacks: Sequence[Callback], state: State, world: World, outer: "Events | None" = None
    ) -> None:
        self.callbacks, self.state, self.world = callbacks, state, world
        self.running: tuple[Callback, str] | None = None
        # A hook that calls `validate` must not be called by it in turn.
        self.busy: list[Any] = [*outer.busy, outer.running] if outer else []
        self.hooks = {
            event: [
                (callback, hook)
                for callback in callbacks
                if (hook := _bind(callback, event)) and (callback, event) not in self.busy
            ]
            for event in EVENTS
        }
        # Ranks may hold different callbacks, so all agree after an event if any could raise a flag there.
        deciding = sum(any(cb._raises_flags for cb, _ in self.hooks[e]) << i for i, e in enumerate(EVENTS))
        deciding = world.union(deciding, "the start of work")
        self.agreed = {e for i, e in enumerate(EVENTS) if deciding >> i & 1 and world.size > 1}

    def fire(self, event: str) -> None:
        """Run the hooks of one event."""
        state = self.state.__dict__
        for callback, hook in self.hooks[event]:
            self.running = callback, event
            changes = hook(**state)
            if changes is not None:
                self._apply(changes, f"{type(callback).__name__}.{event}")
        if event in self.agreed:
            raised = self.world.union(sum(state[flag] << i for i, flag in enumerate(SHARED_FLAGS)), event)
            if raised:
                state.update({flag: True for i, flag in enumerate(SHARED_FLAGS) if raised >> i & 1})

    def fire_after(self, error: BaseException) -> None:
        """Give every callback its `on_train_end`, without letting one of them hide `error`."""
        self.state.exception = error
        for callback, hook in self.hooks["on_train_end"]:
            try:
                hook(**self.state.__dict__)
            except Exception as second:
                error.add_note(f"Then {type(callback).__name__}.on_train_end raised {second!r}")

    def _apply(self, changes: object, source: str) -> None:
        if not isinstance(changes, Mapping):
            raise TypeError(f"{source} returned {type(changes).__name__}; return None or a dict of changes.")
        state = self.state.__dict__
        for key, value in changes.items():
            if key in VALUES:
                state[key] = value
            elif key not in FLAGS:
                raise ValueError(f"{source} returned the unknown key {key!r}. {suggest(key, FLAGS + VALUES)}")
            elif value:  # one callback's False never lowers another's flag
                state[key] = True
