"""Note what a piece of the user's code could change in Python, and put it back."""

import io
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .world import World

MAX_OBJECTS = 200_000
MAX_LENGTH = 100_000
"""A longer list or dict is taken for data, which a loss only reads."""
LEFT_ALONE = (str, bytes, int, float, type(None), types.ModuleType, Dataset, DataLoader, World)
DATA = (str, int, float, type(None), Tensor, np.ndarray, np.generic, dict, list, tuple, set, deque)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Snapshot:
    """The attributes, containers, closures and globals that `roots` lead to. The values of tensors are not copied."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.objects: list[Any] = []
        self.has_iterator = False  # what is taken from one cannot be put back
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._globals: list[tuple[dict[str, Any], str, object]] = []
        self._classes: list[tuple[type, dict[str, object]]] = []
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[Any, Any]] = []
        seen: set[int] = set()
        waiting = deque(roots)
        while waiting and len(seen) < MAX_OBJECTS:
            obj = waiting.popleft()
            if id(obj) not in seen and not isinstance(obj, LEFT_ALONE):
                seen.add(id(obj))
                self.objects.append(obj)
                waiting.extend(self._note(obj))

    def restore(self) -> None:
        """Put back all but the state of random generators."""
        for container, content in self._containers:
            if isinstance(container, dict):
                _refill_dict(container, content)
            elif len(container) != len(content) or any(a is not b for a, b in zip(container, content)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(content)
        for array, values in self._arrays:
            array[...] = values
        for cell, value in self._cells:
            cell.cell_contents = value
        for names, name, value in self._globals:
            names[name] = value
        for kind, attributes in self._classes:
            for name, value in attributes.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient

    def restore_generators(self) -> None:
        for generator, state in self._generators:
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                generator.set_state(state)

    def replace_tensors(self, rows: int, index: list[int]) -> None:
        """Until `restore`, cut each tensor with an axis of `rows`, but for weights and buffers, down to `index`."""
        buffers = {id(b) for obj in self.objects if isinstance(obj, nn.Module) for b in obj.buffers(recurse=False)}

        def cut(value: Any) -> Any:
            if type(value) is tuple and value and all(type(each) is Tensor for each in value):  # as an LSTM's state
                return tuple(map(cut, value))
            if type(value) is Tensor and rows in value.shape and id(value) not in buffers:
                return value.index_select(value.shape.index(rows), torch.tensor(index, device=value.device))
            return value

        for container, content in self._containers:
            if isinstance(container, dict | list):
                entries = content.items() if isinstance(content, dict) else enumerate(content)
                for key, value in entries:
                    if (part := cut(value)) is not value:
                        container[key] = part

    def _note(self, obj: Any) -> Iterator[object]:
        """Note one object's content, and yield what it holds."""
        if isinstance(obj, Tensor):
            if isinstance(obj, nn.Parameter):
                self._gradients.append((obj, obj.grad))
        elif isinstance(obj, np.ndarray):
            if obj.size <= MAX_LENGTH and obj.flags.writeable and obj.flags.owndata:
                self._arrays.append((obj, obj.copy()))
        elif isinstance(obj, GENERATORS):
            with suppress(NotImplementedError):  # the system's own generator has no state
                self._generators.append((obj, _state_of(obj)))
        elif isinstance(obj, dict | list | set | deque | tuple):
            if len(obj) <= MAX_LENGTH:
                content = dict(obj) if isinstance(obj, dict) else list(obj)
                if not isinstance(obj, tuple):
                    self._containers.append((obj, content))
                yield from content.values() if isinstance(content, dict) else content
        elif isinstance(obj, type):
            if _is_users(obj.__module__):
                attributes = {k: v for k, v in vars(obj).items() if k == "__call__" or not k.startswith("__")}
                self._classes.append((obj, attributes))
                yield from attributes.values()
        elif isinstance(obj, Iterator) and not isinstance(obj, io.IOBase):
            self.has_iterator = True
        elif isinstance(obj, types.FunctionType):
            yield from self._note_function(obj)
        elif isinstance(obj, types.MethodType):
            yield from (obj.__self__, obj.__func__)
        elif isinstance(obj, partial):
            yield from (obj.func, obj.args, obj.keywords)
        elif isinstance(obj, types.BuiltinMethodType):  # such as `values.append`
            yield obj.__self__
        elif _may_be_restored(obj):
            yield getattr(obj, "__dict__", None)
            yield from (kind for kind in type(obj).__mro__ if _is_users(kind.__module__))

    def _note_function(self, fn: types.FunctionType) -> Iterator[object]:
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                self._cells.append((cell, cell.cell_contents))
                yield cell.cell_contents
        yield from (vars(fn), fn.__defaults__)
        if _is_users(fn.__module__):
            for name in _names_in(fn.__code__):
                if name in fn.__globals__:
                    self._globals.append((fn.__globals__, name, fn.__globals__[name]))
                    yield fn.__globals__[name]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _may_be_restored(obj: object) -> bool:
    """A library's logger or connection has threads of its own, which go on meanwhile; a loss or a meter has none."""
    if isinstance(obj, nn.Module | types.SimpleNamespace) or _is_users(type(obj).__module__):
        return True
    if type(obj).__module__.startswith("learnlite."):
        return False
    return callable(obj) or all(isinstance(value, DATA) for value in getattr(obj, "__dict__", {}).values())


@cache
def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    installed = package != "__main__" and ("site-packages" in file or "dist-packages" in file)
    return not (installed or package in sys.stdlib_module_names or package == "learnlite")


def _refill_dict(container: dict[Any, Any], content: dict[Any, Any]) -> None:
    """Only what has changed is written, as some libraries' dicts refuse any change."""
    for key in [key for key in container if key not in content]:
        del container[key]
    for key, value in content.items():
        if key not in container or dict.__getitem__(container, key) is not value:
            container[key] = value


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state()
