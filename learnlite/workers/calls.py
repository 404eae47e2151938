"""Carry `in_caller`'s calls from rank 0 to the calling process.

Callbacks and code travel as their place in the list of objects that both sides hold, and all else by value.
"""

import io
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import cloudpickle

from ..base import caller
from ..data.batches import cpu_copy
from ..loop.callback import Callback


def shared_objects(mutable: list[Any], kept: list[Any]) -> list[Any]:
    """Other objects change during the work, so the caller's own would be out of date."""
    return [each for each in mutable if isinstance(each, Callback)] + kept


def relay_calls(shared: list[Any], rank: int, send: Callable[..., None]) -> None:
    """In a rank: send rank 0's calls to the caller, and drop the others'."""
    places = {id(each): place for place, each in enumerate(shared)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            return places.get(id(obj))

    def relay(call: partial, held: bool) -> None:
        if rank == 0:
            Pickler(content := io.BytesIO()).dump((call.func, *cpu_copy((call.args, call.keywords))))
            send("call", content.getvalue(), held)

    caller.relay = relay


def handle_call(shared: list[Any], stack: ExitStack, content: bytes, held: bool) -> None:
    """In the caller: make the call. A context that is `held` goes on `stack`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return shared[place]

    fn, args, keywords = Unpickler(io.BytesIO(content)).load()
    result = fn(*args, **keywords)
    if held:
        stack.enter_context(result)
