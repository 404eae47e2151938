"""Bring a worker's state back into the user's own objects.

Both sides hold one list of objects. The worker sends the contents of those that can change, and
refers to any of them by its place in the list, so identities and aliases survive the round trip.
"""

import types
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..base.memory import collector_paused
from ..loop.callback import Callback
from .parked import is_parked, park
from .serialize import PLAIN_TENSORS, Deserializer, Serializer, state_of

ATOMS = (type(None), bool, int, float, complex, str, bytes)
UNCHANGING = (type, types.FunctionType, types.ModuleType, torch.device, Dataset, DataLoader)
"""Sent, and never taken back."""


def _is_plain_object(obj: Any) -> bool:
    """Whether its attributes are all that there is to it."""
    if isinstance(obj, nn.Module | torch.optim.Optimizer | Callback):
        return True
    kind = type(obj)
    custom = any(
        getattr(kind, name) is not getattr(object, name) for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )
    return (
        hasattr(obj, "__dict__")
        and not custom
        and kind.__new__ is object.__new__
        and isinstance(obj.__getstate__(), dict | None)
    )


def parts(obj: Any) -> Iterator[tuple[str, Any]]:
    """What `obj` holds, each with the text that reaches it."""
    if isinstance(obj, dict):
        yield from (
            (f"[{key!r}]" if isinstance(key, ATOMS) else "[…]", value)
            for key, value in obj.items()
            if not isinstance(value, ATOMS)
        )
    elif isinstance(obj, list | tuple | deque):
        yield from ((f"[{i}]", value) for i, value in enumerate(obj) if not isinstance(value, ATOMS))
    elif _is_plain_object(obj):
        yield from ((f".{name}", value) for name, value in state_of(obj).items())


def find_objects(roots: Iterable[Any], fixed: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The objects under `roots` whose contents come back, and those that only keep their identity."""
    mutable, kept = [], list(fixed)
    seen, queue = {id(obj) for obj in kept}, deque(roots)
    while queue:
        obj = queue.popleft()
        if isinstance(obj, ATOMS) or id(obj) in seen:
            continue
        seen.add(id(obj))
        if isinstance(obj, UNCHANGING):
            kept.append(obj)
            continue
        writable = type(obj) is np.ndarray and obj.flags.writeable
        if (
            writable
            or type(obj) in PLAIN_TENSORS
            or isinstance(obj, dict | list | set | deque | torch.Generator)
            or _is_plain_object(obj)
        ):
            mutable.append(obj)
        queue.extend(part for _, part in parts(obj))
    return mutable, kept


class _StateSerializer(Serializer):
    def __init__(self, file: IO[bytes] | None, places: dict[int, int]) -> None:
        super().__init__(file)
        self.places = places

    def persistent_id(self, obj: Any) -> int | None:
        return self.places.get(id(obj))


@collector_paused()
def write_state(file: IO[bytes], result: Any, mutable: list[Any], kept: list[Any]) -> int:
    """In the worker: write the result and the state, and return where the pickle starts."""
    places = {id(obj): place for place, obj in enumerate(mutable + kept)}
    contents = [_contents(obj) for obj in mutable]
    try:
        serializer = _StateSerializer(file, places)
        serializer.dump((result, contents))
    except Exception:  # one attribute that cannot travel must not cost the weights
        file.seek(0)
        serializer = _StateSerializer(file, places)
        serializer.dump((result, [_sendable(obj, content, places) for obj, content in zip(mutable, contents)]))
    return serializer.finish()


@collector_paused()
def write_back(path: str, start: int, mutable: list[Any], kept: list[Any]) -> Any:
    """In the parent: update the objects in place, and return the result."""
    originals = mutable + kept

    class Receiver(Deserializer):
        def persistent_load(self, place: int) -> Any:
            return originals[place]

    result, contents = Receiver(path, start, None).load()
    for obj, content in zip(mutable, contents):
        if content is not None:
            _refill(obj, content)
    return result


def _contents(obj: Any) -> Any:
    if isinstance(obj, Tensor):
        return obj.detach(), obj.requires_grad
    if isinstance(obj, np.ndarray):
        return obj.view()
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if isinstance(obj, dict):
        return list(obj.items())
    return list(obj) if isinstance(obj, list | set | deque) else state_of(obj)


def _refill(obj: Any, content: Any) -> None:
    if isinstance(obj, Tensor):
        data, requires_grad = content
        if (obj.shape, obj.dtype, obj.layout) == (data.shape, data.dtype, torch.strided) and 0 not in obj.stride():
            obj.detach().copy_(data)
        else:
            obj.data = data.to(obj.device)
        if obj.is_cpu and is_parked(data):
            park(obj)
        if obj.is_leaf:
            obj.requires_grad = requires_grad
    elif isinstance(obj, np.ndarray):
        obj[...] = content
    elif isinstance(obj, torch.Generator):
        obj.set_state(content)
    elif isinstance(obj, dict):
        obj.clear()
        for key, value in content:
            obj[key] = value
    elif isinstance(obj, set):
        obj.clear()
        obj.update(content)
    elif isinstance(obj, list | deque):
        obj.clear()
        obj.extend(content)
    else:
        for name in state_of(obj).keys() - content.keys():
            del vars(obj)[name]
        attributes = {name: value for name, value in content.items() if value is not NotImplemented}
        if isinstance(obj, Callback) and hasattr(obj, "__setstate__"):
            obj.__setstate__(attributes)
        else:
            vars(obj).update(attributes)


def _sendable(obj: Any, content: Any, places: dict[int, int]) -> Any:
    """`content`, less whatever cannot be pickled; that keeps its old value in the parent."""

    def can_send(value: Any, name: str) -> bool:
        try:
            _StateSerializer(None, places).dump(value)
        except Exception as error:
            warnings.warn(f"{name} cannot be sent back from the worker: {error}", stacklevel=1)
            return False
        return True

    if isinstance(content, dict):
        return {
            name: value if can_send(value, f"{type(obj).__name__}.{name}") else NotImplemented
            for name, value in content.items()
        }
    return content if can_send(content, f"A {type(obj).__name__}") else None
