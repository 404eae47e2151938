"""An epoch's order of items, drawn from the user's sampler and cut into batches for the ranks."""

import copy
import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

MAX_UNSIZED = 2**24
"""The most indices that a sampler without a length may yield in an epoch."""


@dataclass
class Plan:
    """Batch `i` is `keys[edges[i]:edges[i + 1]]`, and rank `r` of `W` takes batches `r`, `W + r`, …."""

    keys: np.ndarray
    edges: np.ndarray

    def steps(self, ranks: int) -> int:
        """How many steps every rank takes."""
        return -(-(len(self.edges) - 1) // ranks)

    def spans(self, rank: int, ranks: int) -> Iterator[tuple[int, int]]:
        """Where in `keys` each batch of `rank` starts and ends."""
        starts, ends = self.edges[rank:-1:ranks], self.edges[rank + 1 :: ranks]
        return zip(map(int, starts), map(int, ends), strict=True)


def cut(
    start: int, end: int, size: int, ranks: int, drop_last: bool, two_or_more: bool, keep_rows: bool = False
) -> np.ndarray:
    """The edges of batches of `size`, such that `ranks` in a row form one process's batch.

    A short last one is spread over the ranks, unless `keep_rows` ties each row of a batch to its rank.
    With `two_or_more`, no rank gets a single item if that can be avoided: BatchNorm cannot train on one.
    """
    tail = (end - start) % (size * ranks)
    whole = np.arange(start, end - tail + 1, size)
    if drop_last or not tail:
        return whole
    if not keep_rows:
        fewest = 2 if two_or_more and size > 1 else 1
        parts = min(ranks, max(1, tail // fewest))
        sizes = tail // parts + (np.arange(parts) < tail % parts)
        return np.append(whole, end - tail + np.cumsum(sizes))
    edges = np.append(np.arange(start, end, size), end)
    if two_or_more and size > 1 and tail > 1 and tail % size == 1:
        # To avoid a batch of one, the last two share their items, or merge.
        if size == 2:
            return np.delete(edges, -2)
        edges[-2] -= size // 2 - (size % 2 == 0)
    return edges


def batch_size(loader: DataLoader[Any]) -> int | None:
    """The size of the loader's batches, if they are plain consecutive runs of its sampler."""
    batches = loader.batch_sampler
    return batches.batch_size if type(batches) is BatchSampler else None


def sampler_chain(loader: Any) -> list[Any]:
    """The loader's batch sampler or sampler, then whichever samplers that one wraps."""
    batches = getattr(loader, "batch_sampler", None)
    chain = [getattr(loader, "sampler", None) if batches is None else batches]
    while (inner := getattr(chain[-1], "sampler", None)) is not None:
        chain.append(inner)
    return chain


def generators(loader: Any) -> list[torch.Generator]:
    """The torch generators that the user gave to a loader and its samplers."""
    found = (getattr(owner, "generator", None) for owner in (loader, *sampler_chain(loader)))
    return [each for each in found if isinstance(each, torch.Generator)]


def whole_sampler(loader: DataLoader[Any]) -> Any:
    """What yields the loader's indices or index batches, with any `DistributedSampler` made whole."""
    chain = sampler_chain(loader)
    if batch_size(loader):  # `cut` does the work of a plain batch sampler
        chain = chain[1:]
    *outer, sampler = chain
    if not isinstance(sampler, DistributedSampler):
        return chain[0]
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(whole.dataset)  # type: ignore[arg-type]
    for wrapper in reversed(outer):
        inner, whole = whole, copy.copy(wrapper)
        whole.sampler = inner
    return whole


def is_stateless(loader: DataLoader[Any]) -> bool:
    """Whether an epoch's order follows from the seed alone, whatever was drawn before."""
    plain = (SequentialSampler, RandomSampler, DistributedSampler)
    return type(whole_sampler(loader)) in plain and not generators(loader)


def draw(loader: DataLoader[Any]) -> Plan:
    """Run the sampler once. Until `cut` is applied, each of its entries is a batch."""
    sampler = whole_sampler(loader)
    if loader.generator is not None:  # a plain loop's iterator draws this before the sampler runs
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    lengths = array("q", [0])
    if loader.batch_sampler is not None and not batch_size(loader):
        keys = _collect(_flatten(sampler, lengths), sampler)
        return Plan(keys, np.unique(np.cumsum(lengths)))
    if type(sampler) is SequentialSampler:
        keys = np.arange(len(sampler))
    elif type(sampler) is RandomSampler and _is_plain_shuffle(sampler):
        keys = torch.randperm(len(sampler), device="cpu").numpy()
    else:
        keys = _collect(iter(sampler), sampler)
    return Plan(keys, np.zeros(1, np.int64) if batch_size(loader) else np.arange(len(keys) + 1))


def checksum(indices: Any) -> int:
    """A fingerprint of a sequence of indices."""
    values = np.ascontiguousarray(indices)
    return zlib.crc32(repr(values.tolist()).encode() if values.dtype == object else values.data)


def _is_plain_shuffle(sampler: RandomSampler) -> bool:
    return sampler.generator is None and not sampler.replacement and len(sampler) == len(sampler.data_source)


def _flatten(batches: Iterable[Any], lengths: "array[int]") -> Iterator[Any]:
    for batch in batches:
        keys = batch.tolist() if hasattr(batch, "tolist") else list(batch)
        lengths.append(len(keys))
        yield from keys


def _collect(keys: Iterator[Any], sampler: Any) -> np.ndarray:
    """Keys as one array, eight bytes each, read in chunks so that no list of them all is built."""
    sized = hasattr(sampler, "__len__")
    chunks, count = [np.empty(0, np.int64)], 0
    while chunk := list(islice(keys, 2**16)):
        integers = all(issubclass(kind, int | np.integer) for kind in set(map(type, chunk)))
        chunks.append(np.fromiter(chunk, np.int64 if integers else object, len(chunk)))
        count += len(chunk)
        if not sized and count > MAX_UNSIZED:
            raise ValueError(
                f"{type(sampler).__name__} has no length and yielded over {MAX_UNSIZED:,} indices. "
                "Give it a __len__ and an end, or mark the loader with own_share(loader)."
            )
    return np.concatenate(chunks)
