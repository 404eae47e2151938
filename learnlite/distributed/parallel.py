"""`ParallelTrainer`: one process, each batch split over several GPUs."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..base.device import check_gpu, gpu, gpu_count, gpu_ids_from, using
from ..base.swapping import swapped
from ..base.torch_private import uncompiled
from ..data.batches import count_items, map_leaves
from ..loop.carried import carried_state, may_carry_state
from ..loop.state import Kind, State
from ..loop.strategy import Strategy
from ..scores.losses import Mean, Sum, weigh, with_count
from ..scores.merging.evaluation import Evaluation
from .trainer import GpuIds, Trainer, listed_gpus
from .wrappers import Forwarding, unwrapped

if TYPE_CHECKING:
    from ..learner import Learner


class DataParallel(Forwarding, nn.DataParallel[Any]):
    """torch's wrapper, made to run any function of the model, and to keep the structure of its result."""

    may_carry_state = False  # declared here, or setting it would reach the module

    def __init__(self, module: nn.Module, device_ids: list[int] | None) -> None:
        super().__init__(module, device_ids)
        self.may_carry_state = may_carry_state(module)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.run(
            lambda model, batch: model(*batch[0], **batch[1]),
            (inputs, kwargs),
            count_items(inputs[0] if inputs else kwargs),
        )

    def run(self, fn: Callable[[nn.Module, Any], Any], batch: Any, items: int) -> Any:
        """`fn(replica, chunk)` on each GPU, joined on the first."""
        if len(self.device_ids) < 2:
            return self._checked(fn, None, self.module, batch)
        chunks = split_batch(batch, items, [gpu(index) for index in self.device_ids])
        with uncompiled(self.module) as model:  # a replica's compiled calls would still run the original's layers
            replicas = self.replicate(model, self.device_ids[: len(chunks)])
        # torch's threads inherit whether autocast is on, but not its type.
        kind = self.src_device_obj.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        calls: Any = [partial(self._checked, fn, dtype, replica) for replica in replicas]
        results = self.parallel_apply(calls, [(chunk,) for chunk, _ in chunks], None)
        return join_results(results, [size for _, size in chunks], self.src_device_obj)

    def _checked(
        self, fn: Callable[[nn.Module, Any], Any], dtype: torch.dtype | None, model: nn.Module, batch: Any
    ) -> Any:
        before = carried_state(model) if self.may_carry_state else {}
        with torch.autocast(self.src_device_obj.type, dtype) if dtype else nullcontext():
            result = fn(model, batch)
        if self.may_carry_state:
            _refuse_carried_state(model, before)
        return result


def _refuse_carried_state(model: nn.Module, before: dict[tuple[str, str], Any]) -> None:
    for (path, name), value in carried_state(model).items():
        # Recurrent layers and weight norm keep derived weights as plain attributes.
        if before.get((path, name)) is not value and not name.startswith(("weight", "_flat")):
            raise ValueError(
                f"The model carries {f'{path}.{name}'.lstrip('.')} from batch to batch, which DataParallel "
                "would lose. Use to_distributed, where each rank keeps its own."
            )


def split_batch(batch: Any, items: int, devices: Sequence[torch.device]) -> list[tuple[Any, int]]:
    """Chunks of a batch with their sizes, one per device while the items last. Other leaves go whole to each."""
    size = -(-items // len(devices))

    def chunk(start: int, device: torch.device, leaf: Any) -> Any:
        if isinstance(leaf, list | tuple | Tensor) and getattr(leaf, "ndim", 1) > 0 and len(leaf) == items:
            leaf = leaf[start : start + size]
        return leaf.to(device) if isinstance(leaf, Tensor) else leaf

    starts = zip(range(0, items, size), devices)
    return [(map_leaves(partial(chunk, start, device), batch), min(size, items - start)) for start, device in starts]


def join_results(results: Sequence[Any], sizes: Sequence[int], device: torch.device) -> Any:
    """Chunks' results as one: rows are concatenated, and scalars averaged by what they count."""

    def here(number: Any) -> Any:
        return number.to(device) if isinstance(number, Tensor) else number

    def average(values: Sequence[Any], counts: Sequence[Any]) -> Any:
        counts = list(map(here, counts))
        return sum(weigh(here(value), count) for value, count in zip(values, counts)) / sum(counts), sum(counts)

    def join(*parts: Any) -> Any:
        if isinstance(parts[0], Tensor):
            return torch.cat([part.to(device) for part in parts]) if parts[0].ndim else average(parts, sizes)[0]
        if isinstance(parts[0], Evaluation):
            return join_evaluations(parts)
        if isinstance(parts[0], Sum):
            return Sum(sum(here(part.value) for part in parts))
        if isinstance(parts[0], Mean):
            counts = [size if part.count is None else part.count for part, size in zip(parts, sizes)]
            return Mean(*average([part.value for part in parts], counts))
        return [row for part in parts for row in part] if isinstance(parts[0], list | tuple) else parts[0]

    def join_evaluations(chunks: Sequence[Evaluation]) -> Evaluation:
        """Unless the loss says itself how it merges, its merger works that out from the chunks."""
        declared = [each.declared for each in chunks]
        loss = join(*declared) if all(declared) else chunks[0].value
        joined = Evaluation(loss, map_leaves(join, *(each.rest for each in chunks)), None, chunks[0].batch)
        joined.chunks = list(chunks)
        for name in chunks[0].entries:
            joined.entries[name] = join(*(with_count(each.entries[name], each.batch.items) for each in chunks))
        return joined

    return map_leaves(join, *results)


class ParallelStrategy(Strategy):
    """Calls the model on a chunk of the batch per GPU."""

    runs_whole_batches = False

    def __init__(self, learn: "Learner", device_ids: list[int] | None) -> None:
        super().__init__(learn, learn.world)
        self.place()
        self.wrapper = DataParallel(self.model, device_ids)

    def wrap(self) -> None:
        self.learn.model = self.wrapper

    def current_model(self) -> nn.Module:
        return unwrapped(self.learn.model)

    def call(self, fn: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        if self.current_model() is not self.model or self.world.alone:
            return super().call(fn, batch)
        return self.wrapper.run(fn, batch, count_items(batch))


class ParallelTrainer(Trainer):
    """During a fit, `learn.model` is a `DataParallel` over `device_ids`, by default all GPUs."""

    def __init__(self, learn: "Learner", device_ids: GpuIds = None) -> None:
        self.device_ids = listed_gpus(device_ids) or None
        for index in self.device_ids or ():
            check_gpu(index)
        if not gpu_count():
            warnings.warn(f"CUDA is not available, so to_parallel trains on {learn.device} alone.", stacklevel=3)
        super().__init__(learn)

    @contextmanager
    def strategy(self, state: State) -> Iterator[Strategy]:
        learn, ids = self.learn, []
        if gpu_count():
            ids = self.device_ids or gpu_ids_from(learn.device, gpu_count())
            learn.device = gpu(ids[0])
        with using([gpu(index) for index in ids]):
            strategy = ParallelStrategy(learn, ids or None)
            # A single pass has no train start at which to wrap.
            with swapped(learn, "model", learn.model if state.kind is Kind.FIT else strategy.wrapper):
                yield strategy
