"""Turn batches of indices into batches of data, exactly as the user's loader would."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ..base.randomness import derive_seed, seed_all
from ..base.torch_private import stop_loader_workers
from .plan import Plan
from .sheltered import start_reading

KEPT_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class _Seeded:
    """Indices that seed the loader worker which unpickles them.

    A batch's random draws then depend on its place in the epoch alone, so ranks differ, and a
    resumed fit can skip batches without loading them.
    """

    def __init__(self, seed: int, keys: Any) -> None:
        self.seed, self.keys = seed, keys

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.seed, self.keys)


def _arrive(seed: int, keys: Any) -> Any:
    seed_all(seed)
    return keys


class _Requests:
    """The sampler of the rebuilt loader. Its plan changes each epoch, while loader workers persist."""

    plan: Plan
    seed: int

    def __init__(self, source: DataLoader[Any], rank: int, ranks: int) -> None:
        self.source, self.rank, self.ranks = source, rank, ranks

    def __iter__(self) -> Iterator[Any]:
        for start, end in self.plan.spans(self.rank, self.ranks):
            keys = self.plan.keys[start:end].tolist()
            request = keys[0] if self.source.batch_sampler is None else keys
            yield _Seeded(derive_seed(self.seed, start), request) if self.source.num_workers else request


class Fetcher:
    """Loads one rank's batches of a plan."""

    def __init__(self, source: DataLoader[Any], rank: int, ranks: int) -> None:
        self.source, self.requests = source, _Requests(source, rank, ranks)
        options = {name: getattr(source, name) for name in KEPT_OPTIONS}
        if source.batch_sampler is None:
            options.update(sampler=self.requests, batch_size=None)
        else:
            options.update(batch_sampler=self.requests)
        self.generator = torch.Generator()
        self.loader = DataLoader(source.dataset, generator=self.generator, **options)
        self.reading: Iterator[Any] | None = None

    def read(self, plan: Plan, seed: int) -> Iterator[Any]:
        """This rank's batches, in order."""
        if plan.keys.dtype != object and (table := _as_table(self.source, plan.keys)):
            return self._index(plan, *table)
        self.requests.plan, self.requests.seed = plan, seed
        source = self.source
        if source.batch_sampler is not None and not (source.num_workers or source.pin_memory):
            # All that the loader would do, less its calls to the profiler, which a small model's step notices.
            return (source.collate_fn(_fetch(source.dataset, keys)) for keys in self.requests)
        self.generator.manual_seed(derive_seed(seed, self.requests.rank))
        if not self.source.persistent_workers:
            self.close()
        self.reading = start_reading(self.loader)
        return self.reading

    def close(self) -> None:
        """End the loader's worker processes."""
        stop_loader_workers(self.reading)

    def _index(self, plan: Plan, columns: tuple[torch.Tensor, ...], rows: np.ndarray) -> Iterator[Any]:
        order = torch.from_numpy(rows).to(columns[0].device)
        for start, end in plan.spans(self.requests.rank, self.requests.ranks):
            picked = order[start:end]
            yield [column.index_select(0, picked) for column in columns]


def load_items(loader: DataLoader[Any], keys: list[Any]) -> list[Any]:
    """The items that `loader` would collate into the batch of these keys."""
    return list(_fetch(loader.dataset, keys))


def _fetch(dataset: Any, keys: list[Any]) -> Any:
    in_bulk = getattr(dataset, "__getitems__", None)
    return in_bulk(keys) if in_bulk else [dataset[key] for key in keys]


def _as_table(loader: DataLoader[Any], rows: np.ndarray) -> tuple[tuple[torch.Tensor, ...], np.ndarray] | None:
    """The tensors behind a loader and the rows to take, where indexing them gives just what it would."""
    if loader.collate_fn is not default_collate or loader.batch_sampler is None or loader.num_workers:
        return None
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or not dataset.tensors:
        return None
    device = dataset.tensors[0].device
    for column in dataset.tensors:
        plain = type(column) is torch.Tensor and column.layout == torch.strided and not column.requires_grad
        if not (plain and column.device == device and (column.ndim < 3 or column.is_contiguous())):
            return None
    for indices in subsets:
        rows = np.asarray(indices, dtype=np.int64)[rows]
    return (dataset.tensors, rows) if rows.min(initial=0) >= 0 else None
