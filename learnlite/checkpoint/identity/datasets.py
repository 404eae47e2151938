"""Describe a loader's data: its size, its split, what it holds in memory, and a few of its items."""

import random
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ...base.randomness import private_random_state
from ...data.plan import generators, whole_sampler
from . import facts
from .disk import of_files
from .facts import UNKNOWN, Fact
from .functions import code_of, is_users
from .objects import MAX_LISTED, Describer

PROBES = 16
PROBE_SECONDS = 0.5
"""Slow items are probed for this long, but at least two of them."""


def describe_loader(loader: Any, known: Mapping[int, str]) -> tuple[Fact, Fact]:
    """The facts about a loader, and the doubts: what may tell two jobs apart, but also differs within one."""
    describe = Describer(known, weights=True, data=True)
    if not isinstance(loader, DataLoader):
        return {"batches": describe(loader)}, describe.doubts
    dataset: Any = loader.dataset
    around = Describer({**known, id(dataset): "the dataset"})
    fact: dict[str, Fact] = {}
    if isinstance(dataset, IterableDataset):  # to read from it could take items away, or take long
        fact["stream"] = describe(dataset)
        doubts: Fact = describe.doubts
    else:
        fact |= _contents(dataset, describe, depth=6)
        fact["sampler"] = around(whole_sampler(loader))
        fact["items"], steady = _probe(dataset, known)
        doubts = [of_files(dataset), UNKNOWN if steady else [describe(dataset), describe.doubts]]
    fact |= {"drop_last": loader.drop_last, "collate_fn": around(loader.collate_fn)}
    return fact, [doubts, around.doubts, [generator.initial_seed() for generator in generators(loader)]]


def _contents(dataset: Any, describe: Describer, depth: int) -> dict[str, Fact]:
    """The arrays and lists from which a dataset takes its items, and the same for the datasets that it wraps."""
    length = len(dataset) if hasattr(dataset, "__len__") else None
    fact: dict[str, Fact] = {"length": length}
    if isinstance(dataset, list | tuple | Tensor | np.ndarray):
        return {**fact, "contents": describe(dataset)}
    code = code_of(dataset, ["__getitem__"], libraries=True)
    held = {name: value for name, value in getattr(dataset, "__dict__", {}).items() if name in code.reading.names}
    for name, value in sorted((code_of(dataset, ["__getitem__"]).values | held).items()):
        if name in code.reading.written:
            continue
        parts = value if isinstance(value, list | tuple) and 0 < len(value) <= MAX_LISTED else [value]
        if all(isinstance(part, Dataset) for part in parts):
            fact[name] = [_contents(part, describe, depth - 1) for part in parts if depth]
        elif name == "indices":
            indices = value.tolist() if hasattr(value, "tolist") else value
            whole = isinstance(indices, list | tuple) and all(isinstance(each, int | np.integer) for each in indices)
            fact["split"] = describe(np.array(indices, np.int64) if whole else indices)
        elif isinstance(value, ModuleType | type):
            continue
        elif all(hasattr(part, "shape") for part in parts) or _has_a_row_per_item(value, length):
            fact[name] = describe(value)
        elif all(callable(part) or isinstance(part, float) for part in parts):  # a rare augmentation shows in no item
            fact[name] = Describer(describe.known)(value)
    return fact


def _has_a_row_per_item(value: object, length: int | None) -> bool:
    if isinstance(value, Mapping):
        return bool(value) and all(_has_a_row_per_item(column, length) for column in value.values())
    return isinstance(value, list | tuple | Tensor | np.ndarray) and len(value) == length


def _probe(dataset: Any, known: Mapping[int, str]) -> tuple[Fact, bool]:
    """A few items, each read twice from one seed, and whether they came out the same. What did not is left out."""
    items: list[list[Fact]] = []
    unsteady: set[int] = set()
    deadline = time.monotonic() + PROBE_SECONDS
    try:
        twins, length = [_twin(dataset), _twin(dataset)], len(dataset)
        for twin in twins:
            if hasattr(twin, "set_epoch"):
                twin.set_epoch(0)
        for number in range(min(PROBES, length)):
            if number >= 2 and time.monotonic() > deadline:
                break
            index = number if length <= PROBES else int((number + 1) * 0.6180339887 % 1 * length)
            first, second = (_read(twin, index, known) for twin in twins)
            if len(first) != len(second):
                return UNKNOWN, False
            unsteady.update(place for place, pair in enumerate(zip(first, second)) if facts.difference(*pair))
            items.append(first)
    except Exception:  # its keys may be no numbers, or it may work only in a loader worker
        return UNKNOWN, False
    steady = [[UNKNOWN if place in unsteady else part for place, part in enumerate(item)] for item in items]
    return [*steady, *[UNKNOWN] * (PROBES - len(steady))], not unsteady


def _read(dataset: Any, index: int, known: Mapping[int, str]) -> list[Fact]:
    with private_random_state(index), warnings.catch_warnings(action="ignore"):
        item = dataset[index]
    item = item.to_dict() if hasattr(item, "to_dict") else item  # a graph
    if isinstance(item, Mapping):
        item = [item[key] for key in sorted(item, key=str)]
    parts = item[:MAX_LISTED] if isinstance(item, list | tuple) else [item]
    describe = Describer(known, weights=True)
    return [describe(np.asarray(part) if hasattr(part, "__array_interface__") else part) for part in parts]


def _twin(value: Any, depth: int = 8) -> Any:
    """A copy that shares the data, so that reading it opens no file, fills no cache and draws nothing for the fit."""
    for generator, seeded in (
        (random.Random, random.Random),
        (np.random.RandomState, np.random.RandomState),
        (np.random.Generator, np.random.default_rng),
    ):
        if isinstance(value, generator):
            return seeded(0)
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(0)
    if type(value) in (list, tuple, dict) and depth:
        if len(value) > MAX_LISTED:
            return type(value)(value) if len(value) <= 2**20 else value
        if type(value) is dict:
            return {key: _twin(each, depth - 1) for key, each in value.items()}
        return type(value)(_twin(each, depth - 1) for each in value)
    if isinstance(value, type | FunctionType | MethodType | ModuleType) or not depth:
        return value
    kind = type(value)
    if kind.__new__ is object.__new__ and (isinstance(value, Dataset) or callable(value) or is_users(kind)):
        with suppress(TypeError, AttributeError):
            attributes = {name: _twin(each, depth - 1) for name, each in vars(value).items()}
            if hasattr(kind, "__del__"):  # it would close what the two share
                kind = type(kind.__name__, (kind,), {"__del__": lambda _: None})
            twin = object.__new__(kind)
            vars(twin).update(attributes)
            return twin
    return value
