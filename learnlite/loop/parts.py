"""The one list of what has state in a fit. Each part saves and restores itself."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from ..base.randomness import get_random_state, set_random_state
from ..data.batches import cpu_copy, to_device
from ..data.bunch import is_own_share
from ..data.plan import generators
from .callback import Callback
from .carried import carried_state, set_carried_state
from .loaders import Loaders

if TYPE_CHECKING:
    from .run import Run

States = Mapping[str, dict[str, Any]]
"""Saved state by the name of its part."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@dataclass
class Part:
    """Something with state, under the name that it has in a checkpoint."""

    name: str
    owner: Stateful
    per_rank: bool = False  # it differs between ranks
    bookkeeping: bool = False  # it tells what has happened, and changes nothing that is to come
    large: bool = False  # a copy of it belongs on the CPU, where there is room


def parts_of(run: "Run") -> list[Part]:
    """All that a fit needs in order to go on, in the order in which it is restored."""
    model = run.strategy.model
    parts = [
        Part("position", run.position, bookkeeping=True),
        Part("record", run.record, bookkeeping=True),
        Part("own record", run.record.own, bookkeeping=True, per_rank=True),
        Part("loaders", run.loaders),
        Part("weights", run.strategy, large=True),
        Part("optimizers", run.optimizers, large=True),
        Part("trainable", _Trainable(model)),
        Part("random state", _RandomState(), per_rank=True),
        Part("carried state", _Carried(model, run.world.device), per_rank=True),
    ]
    if is_own_share(run.learn.data.train_dl):
        parts.append(Part("own loader", _OwnGenerators(run.loaders), per_rank=True))
    for turn, optimizer in enumerate(run.optimizers):
        parts.append(Part(f"gradients {turn}", optimizer.gradients))
        parts.append(Part(f"modes {turn}", optimizer.modes))
    seen: Counter[str] = Counter()
    for callback in run.events.callbacks:
        kind = type(callback)
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            seen[kind.__name__] += 1
            parts.append(Part(f"{kind.__name__} {seen[kind.__name__]}", callback))  # type: ignore[arg-type]
    return parts


def load_parts(parts: list[Part], states: States) -> None:
    """Restore each part that has a saved state; a callback added since has none."""
    for part in parts:
        if part.name in states:
            part.owner.load_state_dict(states[part.name])


@contextmanager
def undone(run: "Run") -> Iterator[None]:
    """Run a block, and put all but the bookkeeping back as it was before."""
    parts = [part for part in parts_of(run) if not part.bookkeeping]
    states = {}
    for part in parts:
        try:
            state = part.owner.state_dict()
        except AttributeError:
            if isinstance(part.owner, Callback):  # it may make its state in `on_train_begin`
                continue
            raise
        states[part.name] = cpu_copy(state) if part.large else copy.deepcopy(state)
    try:
        yield
    finally:
        load_parts(parts, states)


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Run a block, and put each module back in training or evaluation mode."""
    modes = [(module, module.training) for module in (model, *model.modules())]  # a wrapper does not list itself
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@dataclass
class _OwnGenerators:
    """Each rank's own loader may shuffle with a generator of another seed than rank 0's."""

    loaders: Loaders

    def state_dict(self) -> dict[str, Any]:
        return {"generators": self.loaders.state_dict()["generators"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for generator, saved in zip(generators(self.loaders.train), state["generators"]):
            generator.set_state(saved)


@dataclass
class _Trainable:
    """Which layers are frozen."""

    model: nn.Module

    def state_dict(self) -> dict[str, Any]:
        return {"requires_grad": [p.requires_grad for p in self.model.parameters()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for p, wanted in zip(self.model.parameters(), state["requires_grad"]):
            p.requires_grad = wanted


class _RandomState:
    def state_dict(self) -> dict[str, Any]:
        return get_random_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_random_state(state)


@dataclass
class _Carried:
    """The hidden state of a model that has `reset`."""

    model: nn.Module
    device: torch.device

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": cpu_copy(carried_state(self.model)) if hasattr(self.model, "reset") else {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_carried_state(self.model, to_device(state["tensors"], self.device))
