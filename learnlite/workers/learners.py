"""Send a learner's work to new ranks: what goes along, and what comes back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ..base.device import CPU, is_gpu
from ..data.plan import generators, sampler_chain
from ..loop.callback import Callback
from . import parked
from .launch import run_on_workers
from .write_back import find_objects

if TYPE_CHECKING:
    from ..learner import Learner

T = TypeVar("T")
_unpatched: dict[type, dict[str, object]] = {}


def run_learner_on_workers(
    learn: "Learner", callbacks: Sequence[Callback], work: Callable[[], T], gpus: Sequence[int | None], timeout: float
) -> T:
    """Rank 0's result of `work`. The learner, its callbacks and its samplers are written back; its data is not."""
    roots, fixed = _state_of(learn, callbacks)
    work = _with_patches(work)
    named = {"learn": learn, **{type(each).__name__: each for each in callbacks}, "The call": work}
    home = next((p.device for p in learn.model.parameters()), CPU)
    try:
        return run_on_workers(work, gpus, named, roots, fixed, timeout)
    finally:
        unpark_learner(learn, callbacks, home)  # a model that was on a GPU is there whole again


def unpark_learner(learn: "Learner", callbacks: Sequence[Callback], device: torch.device) -> None:
    """Move to `device` whatever ranks have left on their GPUs, if it is a GPU."""
    if parked.anything_parked and is_gpu(device):
        mutable, _ = find_objects(*_state_of(learn, callbacks))
        parked.unpark([each for each in mutable if isinstance(each, torch.Tensor)], device)


def _state_of(learn: "Learner", callbacks: Sequence[Callback]) -> tuple[list[Any], list[Any]]:
    """What is written back, and the parts of it that are not."""
    data = learn.data
    loaders = [data.train_dl, *data.valid_dls.values()]
    samplers = [part for loader in loaders for part in (*generators(loader), *sampler_chain(loader))]
    fixed = [each for each in (learn.world, *data.loaders_and_datasets(), data.test_dl) if each is not None]
    return [learn, *callbacks, *samplers], fixed


def note_unpatched(kind: type) -> None:
    """Ranks import `kind` afresh, so their work must bring the methods that `fastcore.patch` adds from now on."""
    _unpatched[kind] = dict(vars(kind))


def _with_patches(work: Callable[[], T]) -> Callable[[], T]:
    for kind, unpatched in _unpatched.items():
        patches = {name: value for name, value in vars(kind).items() if value is not unpatched.get(name)}
        work = partial(_patch_then, kind, patches, work)
    return work


def _patch_then(kind: type, patches: dict[str, object], work: Callable[[], T]) -> T:
    for name, value in patches.items():
        setattr(kind, name, value)
    return work()
