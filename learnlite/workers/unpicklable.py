"""Name the attribute that keeps something from being sent to the ranks."""

import inspect
import types
from collections import deque
from functools import partial
from typing import Any

from .serialize import Serializer
from .write_back import ATOMS, parts


def find_unpicklable(roots: dict[str, Any]) -> str | None:
    """The shortest path to a part that cannot be pickled, and that holds no such part itself."""
    queue, seen = deque(roots.items()), set()
    while queue:
        path, obj = queue.popleft()
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        failing = [(path + step, part) for step, part in _inside(obj) if _fails(part)]
        if not failing and _fails(obj):
            return path.replace("._modules", "")
        queue.extend(failing)
    return None


def _fails(obj: Any) -> bool:
    try:
        if not isinstance(obj, ATOMS):
            Serializer(None).dump(obj)
    except Exception:
        return True
    return False


def _inside(obj: Any) -> list[tuple[str, Any]]:
    if isinstance(obj, types.FunctionType):
        variables = inspect.getclosurevars(obj)
        return [
            (f" (its variable {name})", value) for name, value in {**variables.globals, **variables.nonlocals}.items()
        ]
    if isinstance(obj, type):
        return [(f".{name}", value) for name, value in vars(obj).items() if inspect.isfunction(value) or name[0] != "_"]
    if isinstance(obj, types.MethodType):
        return [(".__self__", obj.__self__), ("", obj.__func__)]
    if isinstance(obj, partial):
        return [(".func", obj.func), (".args", obj.args), (".keywords", obj.keywords)]
    return [*parts(obj), (".__class__", type(obj))]
