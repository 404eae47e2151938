"""Send a learner's work to new ranks: what goes along, and what comes back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ..data.plan import generators, sampler_chain
from ..loop.callback import Callback
from .launch import run_on_workers

if TYPE_CHECKING:
    from ..learner import Learner

T = TypeVar("T")


def run_learner_on_workers(
    learn: "Learner", callbacks: Sequence[Callback], work: Callable[[], T], gpus: Sequence[int | None], timeout: float
) -> T:
    """Rank 0's result of `work`. The learner, its callbacks and its samplers are written back; its data is not."""
    data = learn.data
    loaders = [data.train_dl, data.valid_dl]
    samplers = [part for loader in loaders for part in (*generators(loader), *sampler_chain(loader))]
    fixed = [each for each in (learn.world, *loaders, data.test_dl, data.train_ds, data.valid_ds) if each is not None]
    named = {"learn": learn, **{type(each).__name__: each for each in callbacks}, "The call": work}
    return run_on_workers(work, gpus, named, [learn, *callbacks, *samplers], fixed, timeout)


def with_patches(kind: type, unpatched: dict[str, object], work: Callable[[], T]) -> Callable[[], T]:
    """Ranks import `kind` afresh, so `work` must bring the methods that `fastcore.patch` has added since."""
    patches = {name: value for name, value in vars(kind).items() if value is not unpatched.get(name)}
    return partial(_patch_then, kind, patches, work)


def _patch_then(kind: type, patches: dict[str, object], work: Callable[[], T]) -> T:
    for name, value in patches.items():
        setattr(kind, name, value)
    return work()
