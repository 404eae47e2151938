"""The events of the loop: calling the hooks, applying their changes, and agreeing on the flags."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import compress
from typing import NoReturn

from .callback import Callback, Changes
from .state import FLAGS, SHARED_FLAGS, VALUES, State
from .strategy import Strategy

BATCH_EVENTS = (
    "on_batch_begin",
    "on_loss_begin",
    "on_backward_begin",
    "on_backward_end",
    "on_step_end",
    "on_batch_end",
)
EVENTS = (
    "on_train_begin",
    "on_epoch_begin",
    *BATCH_EVENTS,
    "on_validate_begin",
    "on_validate_end",
    "on_report",
    "on_flush",
    "on_epoch_end",
    "on_train_end",
)

Hook = Callable[..., Changes]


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


def _bind(callback: Callback, event: str) -> Hook | None:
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
    """The hooks of one run. `outer` are those of the fit from which a hook has called `validate` or `get_preds`."""

    def __init__(self, callbacks: Sequence[Callback], state: State, strategy: Strategy, outer: "Events | None") -> None:
        self.callbacks, self.state, self.strategy, self.world = callbacks, state, strategy, strategy.world
        self.running: tuple[Callback, str] | None = None
        # A hook that calls `validate` must not be called by it in turn.
        self.busy: list[tuple[Callback, str] | None] = [*outer.busy, outer.running] if outer else []
        self.hooks = {event: self._hooks_of(event) for event in EVENTS}
        self.agreed = self._events_that_raise_flags() if self.world.size > 1 else set()

    def fire(self, event: str) -> None:
        """Run the hooks of one event. Unless it begins something, all of them run, whatever an earlier one raised."""
        if not self.hooks[event] and event not in self.agreed:
            return
        state, hooks = self.state.__dict__, iter(self.hooks[event])
        try:
            for callback, hook in hooks:
                self.running = callback, event
                changes = hook(**state)
                if changes is not None:
                    self._apply(changes, f"{type(callback).__name__}.{event}")
        except BaseException as error:
            if not event.endswith("_begin"):
                self._end_after(error, event, hooks)
            raise
        if event in self.agreed:
            self.agree_on_flags(event)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Fire `on_<name>_begin`, and `on_<name>_end` however the block ends."""
        end = f"on_{name}_end"
        try:
            self.fire(f"on_{name}_begin")
            yield
        except BaseException as error:
            self._end_after(error, end, self.hooks[end])
        self.fire(end)

    def _end_after(self, error: BaseException, event: str, hooks: Iterable[tuple[Callback, Hook]]) -> NoReturn:
        """Run `hooks` without letting one of them hide `error`, or wait for a rank that will not come."""
        # A hook may catch the error of a `validate` that it called, and the fit then goes on.
        cause = error if self.busy else self.world.fail(error)
        self.state.exception = cause
        for callback, hook in hooks:
            self.running = callback, event
            try:
                hook(**self.state.__dict__)
            except Exception as second:
                cause.add_note(f"Then {type(callback).__name__}.{event} raised {second!r}")
        if cause is error:
            raise error
        raise cause from None

    def _hooks_of(self, event: str) -> list[tuple[Callback, Hook]]:
        free = [callback for callback in self.callbacks if (callback, event) not in self.busy]
        return [(callback, hook) for callback in free if (hook := _bind(callback, event))]

    def _events_that_raise_flags(self) -> set[str]:
        """Ranks may hold different callbacks, so all agree after an event if any could raise a flag there."""
        own = [any(callback._raises_flags for callback, _ in self.hooks[event]) for event in EVENTS]
        return set(compress(EVENTS, self.world.any_of(own, "the start of work")))

    def agree_on_flags(self, event: str) -> None:
        """Raise on this rank every flag that any rank has raised."""
        own = [getattr(self.state, flag) for flag in SHARED_FLAGS]
        for flag in compress(SHARED_FLAGS, self.world.any_of(own, self.strategy.name_meeting(event))):
            setattr(self.state, flag, True)

    def _apply(self, changes: object, source: str) -> None:
        if not isinstance(changes, Mapping):
            raise TypeError(f"{source} returned {type(changes).__name__}; return None or a dict of changes.")
        for key, value in changes.items():
            if key in VALUES:
                setattr(self.state, key, value)
            elif key not in FLAGS:
                raise ValueError(f"{source} returned the unknown key {key!r}. {suggest(key, FLAGS + VALUES)}")
            elif value:  # one callback's False never lowers another's flag
                setattr(self.state, key, True)
