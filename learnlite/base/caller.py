"""Call a function in the process that called `fit`, where a logger's open run or connection lives."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from .world import current_world

relay: Callable[[partial, bool], None] | None = None
"""Set in a rank that `nprocs` has started. It takes a call, and whether that makes a context to hold."""


def in_caller(fn: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    """From a hook on rank 0, call `fn(*args, **kwargs)` in the process that called `fit`. Other ranks skip it.

    With `nprocs`, the rank does not wait. A callback's method or a cell's function is the caller's own, with the
    caller's globals, and the arguments are copies. Otherwise rank 0 is the caller, and this is a plain call.
    """
    if relay:
        relay(partial(fn, *args, **kwargs), False)
    elif _is_rank_0():
        fn(*args, **kwargs)


def hold_in_caller(exits: ExitStack, fn: Callable[..., AbstractContextManager[object]], *args: object) -> None:
    """The same for a context, which lasts until `exits` unwinds, or with `nprocs` until the state has come back."""
    if relay:
        relay(partial(fn, *args), True)
    elif _is_rank_0():
        exits.enter_context(fn(*args))


def _is_rank_0() -> bool:
    world = current_world()
    return world is None or world.rank == 0
