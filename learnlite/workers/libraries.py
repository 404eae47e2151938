"""In the caller: which modules the template should import for the ranks, and whether its copies are still current.

Only installed libraries qualify. The user's own modules may do anything at import, so each rank imports those itself.
"""

import os
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from inspect import getattr_static
from types import FunctionType, ModuleType

SKIPPED = {*sys.stdlib_module_names, "__main__", "learnlite", "torch"}


def libraries_behind(modules: Iterable[str]) -> dict[str, list[str]]:
    """The installed ones among `modules` and among those that the others name, by package."""
    packages: dict[str, list[str]] = {}
    seen, queue = set(), list(modules)
    while queue:
        name = queue.pop()
        package = name.partition(".")[0]
        if name in seen or package in SKIPPED or not (spec := spec_of(name) or spec_of(package)):
            continue
        seen.add(name)
        if "-packages/" in (spec.origin or ""):  # site-packages or dist-packages
            packages.setdefault(package, []).append(name)
        elif spec_of(name):
            queue += _named_by(sys.modules[name])
    return {package: sorted(names) for package, names in sorted(packages.items())}


def imported_files(besides: Container[str]) -> dict[str, str]:
    """The file of each module that this process has imported, and that another could import by the same name."""
    specs = {name: spec_of(name) for name in list(sys.modules) if name not in besides}
    return {name: str(spec.origin) for name, spec in specs.items() if spec and spec.has_location}


def spec_of(name: str) -> ModuleSpec | None:
    """Of a module that is imported under its own name. This wakes no lazy module."""
    with suppress(KeyError, AttributeError):
        spec: ModuleSpec = object.__getattribute__(sys.modules[name], "__spec__")
        return spec if spec.name == name else None
    return None


class Version:
    """Of a module, at the time when the template imported it."""

    def __init__(self, name: str, file: str) -> None:
        self.name, self.file, self.spec, self.changed = name, file, spec_of(name), _change_time(file)

    def is_current(self) -> bool:
        """Whether the file is as it was, and the caller has not reloaded the module, which gives it a new spec."""
        return self.changed == _change_time(self.file) and (self.spec is None or self.spec is spec_of(self.name))


def _change_time(file: str) -> int | None:
    try:
        return os.stat(file).st_ctime_ns
    except OSError:
        return None


def _named_by(module: ModuleType) -> Iterator[str]:
    for value in list(vars(module).values()):
        kind = type(value)  # `isinstance` would wake a lazy object
        if issubclass(kind, ModuleType):
            yield getattr_static(value, "__name__", "")
        elif issubclass(kind, type):
            yield from (str(base.__module__) for base in value.__mro__)
        else:
            yield str(value.__module__ if kind is FunctionType else kind.__module__)
