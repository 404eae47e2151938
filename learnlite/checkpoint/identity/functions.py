"""The code that an object runs: its methods, and the user's functions that those call."""

import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FunctionType

from torch import nn

from ...loop.callback import Callback
from ...loop.events import EVENTS
from .bytecode import Reading, read

HOOKS = ("around", *EVENTS)
ENTRIES = ("forward", "backward", "__call__", "__getitem__", "__iter__", "__next__", "__len__", "set_epoch", *HOOKS)
"""The methods that torch or the loop call."""
PACKAGE = Path(__file__).parents[2]


@dataclass
class Code:
    """The joint reading of some functions, and the values that they take from outside."""

    reading: Reading = field(default_factory=Reading)
    values: dict[str, object] = field(default_factory=dict)


def is_users(thing: type | FunctionType) -> bool:
    """Whether a class or function is the user's own, and not that of an installed library."""
    if isinstance(thing, FunctionType):
        return not _is_installed(thing.__code__.co_filename)
    module = sys.modules.get(thing.__module__)
    if module is None or thing.__module__ == "__main__":
        return True
    return not _is_installed(getattr(module, "__file__", None) or "<frozen")


def code_of(owner: object, names: Iterable[str] = ENTRIES, libraries: bool = False) -> Code:
    """All the code that a function reaches, or an object's or class's methods called `names`.

    The methods that come from a library count only with `libraries`, and its functions never do.
    """
    code, seen, asked = Code(), set(), set(names)
    queue = [owner] if isinstance(owner, FunctionType) else _methods(owner, asked, libraries)
    for function in queue:
        if function in seen:
            continue
        seen.add(function)
        reading = read(function.__code__)
        code.reading.add(reading)
        for name, value in _outer_values(function, reading):
            if isinstance(value, FunctionType) and is_users(value := unwrapped(value)):
                queue.append(value)
            elif code.values.setdefault(name, value) is not value:
                code.values[f"{name} ({len(code.values)})"] = value
        if not isinstance(owner, FunctionType):
            queue += _methods(owner, reading.names - asked, libraries)
            asked |= reading.names
    return code


def unwrapped(function: FunctionType) -> FunctionType:
    """The function inside a library's decorators, such as `torch.no_grad`."""
    while not is_users(function) and isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
        function = inner
    return function


def constructor_parameters(kind: type, libraries_only: bool = False) -> set[str]:
    """The parameters of the constructors of a class and of its bases."""
    names: set[str] = set()
    for base in kind.__mro__:
        if isinstance(init := vars(base).get("__init__"), FunctionType) and not (libraries_only and is_users(base)):
            with suppress(ValueError):
                names.update(inspect.signature(init).parameters)
    return names


def _methods(owner: object, names: set[str], libraries: bool) -> list[FunctionType]:
    found = []
    owner_class = owner if isinstance(owner, type) else type(owner)
    for base in owner_class.__mro__:
        if base not in (Callback, nn.Module) and (libraries or is_users(base)):
            for name in sorted(names & vars(base).keys()):
                member = vars(base)[name]
                member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if isinstance(member, FunctionType):
                    found.append(unwrapped(member))
    return found


def _outer_values(function: FunctionType, reading: Reading) -> Iterator[tuple[str, object]]:
    code, cells = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it has no value yet
            cells[name] = cell.cell_contents
    for name in sorted(reading.variables - {"__class__"}):
        if name in cells:
            yield name, cells[name]
        elif name in function.__globals__ and name not in (*code.co_freevars, *code.co_cellvars):
            yield name, function.__globals__[name]
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))
    for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
        if name in reading.arguments | reading.variables:
            yield name, value


@cache
def _is_installed(filename: str) -> bool:
    if filename.startswith("<"):  # a cell, or code that was typed in
        return filename.startswith("<frozen")
    path = Path(filename)
    roots = [str(PACKAGE), sysconfig.get_path("stdlib"), *site.getsitepackages()]
    return any(map(path.is_relative_to, roots)) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
