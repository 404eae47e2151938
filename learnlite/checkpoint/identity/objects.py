"""Describe any object by its settings and its code, in the same way in every process."""

import argparse
import dataclasses
import enum
import math
import os
import random
import re
import uuid
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...base.torch_private import hooks_on
from ...loop.callback import Callback
from . import facts
from .bytecode import Reading
from .facts import UNKNOWN, Fact
from .functions import ENTRIES, Code, code_of, constructor_parameters, is_users, unwrapped
from .lists import MAX_LEAVES, SCALARS, key_text, of_list

INCIDENTAL = {
    *("device", "rank", "local_rank", "world_size", "num_replicas", "num_workers", "epoch", "training", "verbose"),
    *("fused", "foreach", "capturable", "inplace", "gradient_checkpointing", "use_cache"),
    *("name_or_path", "problem_type", "transformers_version"),  # Hugging Face fills these in by itself
}
"""Attributes that say where or how fast something runs, and not what it computes."""
CLOCKS = {"time", "monotonic", "perf_counter", "now", "utcnow", "strftime", "uuid4", "getpid"}
DRAWS = {"rand", "randn", "randint"}
"""What a constructor takes from these is no setting."""
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
MAX_DEPTH, MAX_OBJECTS, MAX_LISTED = 12, 2000, 32
WEIGHT_ELEMENTS = 2**18

Names = frozenset[str]
"""What the code that holds an object mentions. Of a bag of settings, such as `args`, only those count."""


class Describer:
    """`known` names, by id, the objects that are described elsewhere.

    With `weights`, the values in a module count, as a teacher's must. With `data`, so do the files that are named.
    """

    def __init__(self, known: Mapping[int, str], weights: bool = False, data: bool = False) -> None:
        self.known, self.weights, self.data = known, weights, data
        self.doubts: list[Fact] = []  # what may tell two jobs apart, but also differs within one
        self.mentioned: set[str] = set()  # by all the code so far
        self.written: set[str] = set()  # and what it changes
        self.variables: set[str] = set()  # the outer ones that it reads as settings
        self.reached: dict[int, object] = {}  # by id, which stays theirs while they are held here
        self.open: list[int] = []
        self.objects = 0

    def __call__(self, value: object, names: Names = frozenset()) -> Fact:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, enum.Enum | torch.dtype | range | slice | complex):
            return str(value)
        if isinstance(value, str | PurePath | torch.device):
            return self._text(str(value))
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, SCALARS):
            return value
        if id(value) in self.known:
            return self.known[id(value)]
        self.reached[id(value)] = value
        self.objects = self.objects + 1 if self.open else 0
        if id(value) in self.open or len(self.open) >= MAX_DEPTH or self.objects > MAX_OBJECTS:
            return self._unseen(type(value).__name__)
        self.open.append(id(value))
        try:
            return self._compound(value, names)
        except Exception:  # an object that cannot be looked into must not stop the fit
            return self._unseen(UNKNOWN)
        finally:
            self.open.pop()

    def module(self, root: nn.Module, names: Names = frozenset()) -> dict[str, Fact]:
        """Each layer's type, settings and shapes, and the code of the user's own classes."""
        layers = {path: layer for path, layer in root.named_modules() if type(layer).__name__ != "OptimizedModule"}
        codes = {kind: code_of(kind, (*ENTRIES, *names)) for kind in dict.fromkeys(map(type, layers.values()))}
        names = names.union(*(code.reading.names for code in codes.values()))
        codes = {kind: code_of(kind, (*ENTRIES, *names)) for kind in codes}  # a layer calls its children's methods
        fact: dict[str, Fact] = {}
        for path, layer in layers.items():
            state = codes[type(layer)].reading.written
            own = {"type": type(layer).__name__, **self._attributes(layer, codes[type(layer)].reading, names)}
            for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
                if nn.parameter.is_lazy(tensor):
                    own[name] = UNKNOWN
                elif self.weights and name not in state and id(tensor) not in self.known:
                    own[name] = facts.of_array(tensor, WEIGHT_ELEMENTS)
                elif isinstance(tensor, nn.Parameter):
                    own[name] = f"{tensor.dtype} {tuple(tensor.shape)}"
            if hooks := [self(hook) for hook in hooks_on(layer) if _has_effect(hook)]:
                own["hooks"] = hooks
            fact[".".join(part for part in path.split(".") if part != "_orig_mod") or "itself"] = own
        return fact | {kind.__name__: self._code(code, names) for kind, code in codes.items() if code.reading.tokens}

    def many(self, values: Sequence[object]) -> Fact:
        """A long list, by its strings and numbers."""
        fact, folder = of_list(values)
        if folder and self.data:
            self.doubts.append(folder)
        return fact

    def _compound(self, value: Any, names: Names) -> Fact:
        if isinstance(value, Tensor | np.ndarray):
            if value.dtype == object:
                return self.many(value.ravel()[:: max(1, math.prod(value.shape) // MAX_LEAVES)].tolist())
            return facts.of_array(value) if self.weights or not isinstance(value, nn.Parameter) else list(value.shape)
        if isinstance(value, bytes | bytearray):
            return {"checksum": zlib.crc32(value)}
        if isinstance(value, Mapping):
            keys = _mentioned_among(value, names)
            if len(keys) > 8 * MAX_LISTED:
                return self.many([(key, value[key]) for key in sorted(islice(keys, MAX_LEAVES), key=key_text)])
            return {key_text(key): self(value[key], names) for key in keys}
        if isinstance(value, set | frozenset):
            return self(sorted(map(key_text, value)))
        if isinstance(value, list | tuple):
            return [self(each, names) for each in value] if len(value) <= MAX_LISTED else self.many(value)
        if isinstance(value, GENERATORS):
            self.doubts.append(_generator_state(value))
            return type(value).__name__
        if type(value).__module__.startswith("pandas") and hasattr(value, "iloc"):
            return self(value.iloc[:: max(1, value.size // MAX_LEAVES)].to_numpy())
        if isinstance(value, nn.Module):
            return self.module(value, names)
        return self._callable(value, names) or self._object(value, names)

    def _callable(self, value: Any, names: Names) -> Fact:
        if isinstance(value, partial):
            function = self(value.func)
            names = frozenset(self.mentioned)
            keywords = {key: self(each, names) for key, each in value.keywords.items() if key not in INCIDENTAL}
            if not value.args and not keywords:
                return function
            return {"type": "a partial", "function": function, "arguments": self(value.args, names), **keywords}
        if isinstance(value, MethodType):
            self.mentioned.add(value.__name__)
            return {"type": value.__name__, "of": self(value.__self__, frozenset([value.__name__]))}
        if isinstance(value, FunctionType):
            if is_users(value := unwrapped(value)):
                return {"type": "a function", **self._code(code_of(value), frozenset())}
            if not value.__closure__ or "<locals>" not in value.__qualname__:
                return value.__name__
            cells = zip(value.__code__.co_freevars, value.__closure__)
            return {"type": value.__name__, **{name: self(cell.cell_contents) for name, cell in cells}}
        if isinstance(value, type) and is_users(value):
            code = code_of(value, (*ENTRIES, *names))
            held = {name: each for name, each in _class_attributes(value).items() if name in names - self.written}
            return {
                "type": value.__name__,
                **{name: self(held[name], names) for name in held},
                **self._code(code, names),
            }
        if value is os and {"environ", "getenv"} & names:
            return {
                name: self(os.environ[name]) for name in os.environ.keys() & names if name.lower() not in INCIDENTAL
            }
        if isinstance(value, ModuleType):  # the user's own may hold settings
            held = {name: each for name, each in vars(value).items() if name in names}
            users = is_users(type("", (), {"__module__": value.__name__}))
            return self(held) if users and held else value.__name__
        return value.__name__ if isinstance(value, type | BuiltinFunctionType | np.ufunc) else None

    def _object(self, value: object, names: Names) -> Fact:
        kind = type(value)
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            return self(vars(value), names)
        if dataclasses.is_dataclass(value) and not callable(value):
            fields = [field.name for field in dataclasses.fields(value) if field.name not in INCIDENTAL]
            return self({name: getattr(value, name, None) for name in fields}, names)
        # A library's other objects are files, loggers and the like.
        computes = callable(value) or self.data or kind.__module__.startswith(("torch.", "learnlite."))
        if not (is_users(kind) or computes) or isinstance(value, torch.optim.Optimizer):
            return kind.__name__
        if self.data and not hasattr(value, "__dict__"):
            return self._unseen(kind.__name__)
        code = code_of(value, (*ENTRIES, *names))
        names |= code.reading.names
        return {"type": kind.__name__, **self._attributes(value, code.reading, names), **self._code(code, names)}

    def _attributes(self, owner: object, reading: Reading, names: Names) -> dict[str, Fact]:
        """Its settings, without the state that its methods keep."""
        kind, held = type(owner), dict(getattr(owner, "__dict__", {}))
        layer, users = isinstance(owner, nn.Module), is_users(kind)
        wanted = constructor_parameters(kind, libraries_only=True)
        if users:
            held = _class_attributes(kind) | held
            given = {name for name in constructor_parameters(kind) if isinstance(held.get(name), SCALARS)}
            changing = CLOCKS | DRAWS if isinstance(owner, Callback) else CLOCKS
            state = reading.written - given
            state |= {name for name, source in code_of(kind, ["__init__"]).reading.sources if source in changing}
            wanted = (wanted | names | set(ENTRIES)) - state
        elif layer:
            wanted |= {name for name, each in held.items() if not name.startswith("_") and _is_plain(each)}
        else:
            wanted |= {f"_{name}" for name in wanted}
        names = names if users else frozenset()  # what a library's code reads is not known
        wanted -= INCIDENTAL | (_MODULE_INSIDES if layer else set())
        if layer and not self.weights:  # such a tensor is a cache, or hidden state
            wanted -= {name for name, each in held.items() if isinstance(each, Tensor)}
        return {name: self(held[name], names) for name in sorted(wanted & held.keys()) if held[name] is not None}

    def _code(self, code: Code, names: Names) -> dict[str, Fact]:
        reading = code.reading
        if not reading.tokens:
            return {}
        self.mentioned |= reading.names
        self.written |= reading.written
        settings = {name: each for name, each in code.values.items() if name not in reading.written | INCIDENTAL}
        self.variables |= settings.keys()
        fact = {name: self(each, names | reading.names) for name, each in settings.items()}
        return {**fact, facts.CODE: {"checksum": facts.checksum(reading.tokens)}}

    def _unseen(self, fact: Fact) -> Fact:
        """Data that cannot be looked into may be any, so no finished run is taken for its own."""
        if self.data:
            self.doubts.append(uuid.uuid4().hex)
        return fact

    def _text(self, text: str) -> Fact:
        if re.fullmatch(r"(cpu|cuda|mps|xpu)(:\d+)?", text):
            return "a device"
        if self.data and os.path.isfile(text):
            with suppress(OSError), open(text, "rb") as file:
                return {"bytes": os.path.getsize(text), "checksum": zlib.crc32(file.read(2**16))}
        if self.data and os.path.isdir(text):
            with suppress(OSError), os.scandir(text) as entries:
                files = [f"{each.name} {each.stat().st_size}" for each in islice(entries, 256)]
                self.doubts.append(facts.checksum(sorted(files)))
        if os.path.isabs(text):  # the folder may have moved
            if self.data:
                self.doubts.append(text)
            return "a path"
        return text if len(text) <= 200 else {"checksum": facts.checksum([text])}


_MODULE_INSIDES = set(vars(nn.Module()))


def _class_attributes(kind: type) -> dict[str, object]:
    shared = {name: each for base in kind.__mro__[::-1] if is_users(base) for name, each in vars(base).items()}
    return {name: each for name, each in shared.items() if not hasattr(each, "__get__")}


def _has_effect(hook: object) -> bool:
    """Whether a hook is the user's, and does more than watch."""
    while isinstance(hook, partial | MethodType):
        hook = hook.func if isinstance(hook, partial) else hook.__func__
    if isinstance(hook, FunctionType) and not is_users(hook := unwrapped(hook)):
        return False
    reading = code_of(hook, ["__call__"]).reading
    return reading.returns or reading.acts


def _mentioned_among(mapping: Mapping[Any, object], names: Names) -> list[Any]:
    keys = list(mapping)
    mentioned = [key for key in keys if isinstance(key, str) and key in names]
    return mentioned if mentioned and not {"items", "values", "keys"} & names else keys


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, (*SCALARS, FunctionType, BuiltinFunctionType, enum.Enum))


def _generator_state(generator: Any) -> Fact:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if isinstance(generator, np.random.Generator):
        return facts.checksum([str(generator.bit_generator.state)])
    state = generator.getstate()[1] if isinstance(generator, random.Random) else generator.get_state()[1].tolist()
    return facts.checksum([str(state)])
