"""Turn state into what `torch.load(weights_only=True)` reads, and back."""

import copy
import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Place = tuple[Any, ...]
"""The keys that lead to a value."""
Types = dict[Place, tuple[Any, ...]]
"""What stood at each place that holds a plainer value now."""

ATOMS = frozenset({type(None), bool, int, float, str})
FACTORIES: dict[str, Callable[[], Any]] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class Unloadable(TypeError):
    """State holds a value that could not be loaded without running code."""


def to_plain(state: Any, name: str) -> tuple[Any, Types]:
    """`state` with NumPy's values, paths and deques made plain, and what `from_plain` needs to undo that."""
    types: Types = {}
    loadable: set[type] = {Tensor, nn.Parameter}

    def plain(value: Any, place: Place) -> Any:
        kind = type(value)
        if kind in ATOMS or (kind in (Tensor, nn.Parameter) and not vars(value)):
            return value
        if simpler := _simplify(value):
            value, types[place] = simpler
            kind = type(value)
        if kind in (list, tuple, set):
            return kind(plain(each, (*place, index)) for index, each in enumerate(value))
        if kind in (dict, OrderedDict, Counter):
            result = copy.copy(value)  # a state dict has its layers' versions as an attribute
            result.clear()
            for key, each in value.items():
                key = key if type(key) in ATOMS else to_plain(key, name)[0]
                result[key] = plain(each, (*place, key))
            return result
        if kind not in ATOMS and (kind not in loadable or getattr(value, "__dict__", None)):
            _require_loadable(value, name + "".join(f"[{key!r}]" for key in place))
            loadable.add(kind)
        return value

    return plain(state, ()), types


def from_plain(value: Any, types: Types) -> Any:
    """What `to_plain` was given."""
    on_the_way = {place[:length] for place in types for length in range(len(place) + 1)}

    def original(value: Any, place: Place) -> Any:
        if place not in on_the_way:
            return value
        if isinstance(value, dict):
            for key in value:
                value[key] = original(value[key], (*place, key))
        elif isinstance(value, list | tuple):
            value = type(value)(original(each, (*place, index)) for index, each in enumerate(value))
        return _rebuild(value, *types[place]) if place in types else value

    return original(value, ())


def _simplify(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    if isinstance(value, np.generic):
        return value.item(), ("number", value.dtype.str)
    if isinstance(value, np.ndarray):
        native = np.array(value, value.dtype.newbyteorder("="), order="C")
        data = torch.from_numpy(native) if value.dtype.kind in "biufc" else native.ravel().tolist()
        return data, ("array", value.dtype.str, value.shape)
    if isinstance(value, PurePath):
        return str(value), ("path",)
    if type(value) is deque:
        return list(value), ("deque", value.maxlen)
    if type(value) is defaultdict and value.default_factory in FACTORIES.values():
        return dict(value), ("defaultdict", value.default_factory.__name__)  # type: ignore[union-attr]
    return None


def _rebuild(value: Any, kind: str, *details: Any) -> Any:
    if kind == "number":
        return np.array(value, details[0])[()]
    if kind == "array":
        dtype, shape = details
        if isinstance(value, Tensor):
            return value.numpy().astype(dtype, copy=False)
        return np.fromiter(value, dtype, len(value)).reshape(shape)
    if kind == "path":
        return Path(value)
    if kind == "deque":
        return deque(value, details[0])
    return defaultdict(FACTORIES[details[0]], value)


def _require_loadable(value: object, name: str) -> None:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except Exception as error:
        raise Unloadable(
            f"{name} is a {type(value).__name__}, which could not be loaded without running code. "
            "Saved state must hold only tensors, arrays, numbers, strings, lists and dicts."
        ) from error
