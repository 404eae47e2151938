"""Run a loss on a whole batch and on parts of it, to see how they relate."""

import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...base.snapshot import Snapshot
from ...base.world import World
from ...data.batches import count_items, cpu_copy, map_leaves, to_device
from ...data.rows import Rows, find_rows, join, map_columns
from ..losses import Mean, Sum
from .evidence import Trial
from .rehearsal import Rehearsal
from .results import Result, read_loss, split_outputs
from .trace import Trace
from .tracer import Tracer


@dataclass
class Batch:
    """What a loss is called on. `collate` makes such a batch anew from dataset `keys`, where a loader allows that."""

    content: Any
    items: int
    counts: bool = True  # False for an idle rank's stand-in
    keys: Any = None
    collate: Callable[[Sequence[Any]], Any] | None = None
    axes: list[int | None] | None = None  # along which its tensors have their rows, if that is known

    def copy(self) -> Any:
        """The content, such that nothing that a loss does to it reaches the real batch or its graph."""
        return map_leaves(_cut_off, self.content)

    def rows(self) -> Rows | None:
        with suppress(TypeError, ValueError):  # a container of the user's that cannot be rebuilt
            return find_rows(self.content, self.items, self.axes)
        return None

    def with_own_dicts(self) -> "Batch":
        """This batch, safe from a loss that takes entries out of a dict in it."""
        content = self.content
        if type(content) in (list, tuple):
            content = type(content)([_dict_copied(part) for part in content])
        return Batch(_dict_copied(content), self.items, self.counts, self.keys, self.collate, self.axes)


@dataclass
class Subject:
    """A loss or metric: `invoke(fn, content)` calls it, and `roots` lead to all that the call may change."""

    name: str
    fn: Callable[..., Any]
    check: Callable[[Any], None]  # raises if a result has the wrong form
    invoke: Callable[[Callable[..., Any], Any], Any] = lambda fn, content: fn(*content)
    roots: Sequence[object] = ()
    model: nn.Module | None = None  # if the call runs it
    returns_more: bool = False  # it may return `(loss, output, target)`
    with_logits: bool = False  # of a library's output; a language model's are too large to keep for nothing
    training: bool | None = None  # whether a loss is trained on, or validated; None for a metric
    with_sites: bool = True  # False once part of it has run in a compiled graph, which has no call stack

    def call(self, *args: Any) -> Result:
        """`fn(*args)`. It runs under the tracer, which must see a dict's entries being added up."""
        returned = self.fn(*args)
        if self.training is None:
            return Result(returned)
        loss, rest = split_outputs(returned, args[-1], self.with_logits) if self.returns_more else (returned, ())
        return read_loss(loss, rest, self.training)

    @property
    def reads_an_iterator(self) -> bool:
        """Whether it may take a batch of its own at each call, which a rehearsal would use up."""
        return Snapshot([self.fn]).has_iterator

    def rehearse(self, content: Any, tracer: Tracer) -> Any:
        """The loss of `content`, from no hidden state of an earlier batch, whose rows would not match."""
        if callable(reset := getattr(self.model, "reset", None)):
            reset()
        return self.invoke(partial(tracer.run, self.call), content).loss

    def rehearsal(self, world: World) -> Rehearsal:
        return Rehearsal(world, [self.fn, *self.roots])


@dataclass
class _Cutter:
    """Makes a batch from some of `count` rows. With `sides`, tensors that the loss holds itself are cut alike."""

    take: Callable[[list[int]], Any]
    count: int
    sides: bool = False


class NoTrial(Exception):
    """The loss could not be run on parts of its batch."""


def own_trials(subject: Subject, world: World, batch: Batch) -> list[Trial]:
    """Trials on this rank's batch, cut in the first way that the loss accepts."""
    if world.size == 1 and subject.reads_an_iterator:  # one process has too little to gain
        raise NoTrial("it reads an iterator")
    reason = "it is not clear how to cut its batch into items"
    cutters = [each for cutter in _cutters(batch) for each in _precisions(subject, cutter)]
    cutters += [replace(cutter, sides=True) for cutter in cutters[:1]]
    for cutter in cutters:
        try:
            trials = [_trial(subject, world, cutter, *_uneven_parts(cutter.count))]
        except Exception as error:
            reason = f"on a part of its batch it raised {error!r}" if cutter is cutters[0] else reason
            continue
        trials[0].items = cutter.count
        if cutter.count > 1:
            with suppress(Exception):  # it may need some variety in a batch
                trials.append(_trial(subject, world, cutter, *_single_items(cutter.count)))
        return trials
    if cutters and cutters[0].count > 1:
        with suppress(Exception):
            trial = _trial(subject, world, cutters[0], *_full_parts(cutters[0].count))
            return [replace(trial, items=cutters[0].count)]
    raise NoTrial(reason)


def portable(batch: Batch) -> Batch:
    """What another rank needs of `batch` for a joint trial."""

    def on_cpu(leaf: Any) -> Any:
        return cpu_copy(leaf).requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf

    rows = batch.rows()
    keys = None if batch.keys is None or batch.collate is None else list(batch.keys)
    return Batch(None if rows is None else map_columns(partial(map_leaves, on_cpu), rows), batch.items, keys=keys)


def joint_trial(subject: Subject, world: World, own: Batch, batches: Sequence[Batch]) -> list[Trial]:
    """A trial whose parts are several ranks' `portable` batches."""
    reason = "it is not clear how to join the ranks' batches"
    for cutter, sizes in _joint_cutters(world, own, batches):
        parts = [list(range(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes))]
        for each in _precisions(subject, cutter):
            try:
                return [_trial(subject, world, each, list(range(cutter.count)), parts)]
            except Exception as error:
                reason = f"on the ranks' batches together it raised {error!r}"
    raise NoTrial(reason)


def two_parts(batch: Batch) -> tuple[Callable[[], Any], Callable[[], Any]] | None:
    """Functions that make two small batches of other items each; None if it cannot be cut."""
    for cutter in _cutters(batch):
        first, second = [0, 1 % cutter.count], [cutter.count - 1 - i % cutter.count for i in range(3)]
        return partial(cutter.take, first), partial(cutter.take, second)
    return None


def first_part(batch: Batch) -> Any:
    """Some of a batch's items, as a batch of another size; None if it cannot be cut."""
    for cutter in _cutters(batch):
        _, parts = _uneven_parts(cutter.count)
        return cutter.take(next(index for index in [*parts, [0, 0], [0, 0, 0]] if len(index) != cutter.count))
    return None


def _cutters(batch: Batch) -> list[_Cutter]:
    """Slicing comes first where each tensor plainly has a row per item, as it reads nothing from the dataset."""
    rows, cutters = batch.rows(), []
    if rows is not None and rows.is_even:
        cutters.append(_Cutter(rows.take, rows.count))
    if batch.collate is not None and batch.keys is not None and len(batch.keys):
        cutters.append(_Cutter(partial(_collate_at, batch.collate, batch.keys), len(batch.keys)))
    return cutters if rows is not None and _is_obvious(rows, batch) else cutters[::-1]


def _is_obvious(rows: Rows, batch: Batch) -> bool:
    return rows.count == batch.items and rows.is_plain and not rows.is_ambiguous and set(rows.axes) <= {0, None}


def _joint_cutters(world: World, own: Batch, batches: Sequence[Batch]) -> list[tuple[_Cutter, list[int]]]:
    ranks: list[Rows] = [each.content for each in batches]
    sliceable = all(rows is not None and rows.is_even and rows.axes == ranks[0].axes for rows in ranks)
    plain = sliceable and all(map(_is_obvious, ranks, batches))
    cutters = []
    if sliceable:
        sizes = [rows.count for rows in ranks]
        cutters.append((_Cutter(lambda index: to_device(join(ranks).take(index), world.device), sum(sizes)), sizes))
    if own.collate is not None and all(each.keys for each in batches):
        keys = [key for each in batches for key in each.keys]
        cutter = _Cutter(partial(_collate_at, own.collate, keys), len(keys))
        cutters.append((cutter, [len(each.keys) for each in batches]))
    return cutters if plain else cutters[::-1]


def _precisions(subject: Subject, cutter: _Cutter) -> list[_Cutter]:
    """Outputs in half precision are tried in single precision first, where rounding hides less."""
    return [cutter] if subject.returns_more else [replace(cutter, take=partial(_widened, cutter.take)), cutter]


def _widened(take: Callable[[list[int]], Any], index: list[int]) -> Any:
    def widen(leaf: Any) -> Any:
        return leaf.float() if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.itemsize < 4 else leaf

    return map_leaves(widen, take(index))


def _collate_at(collate: Callable[[Sequence[Any]], Any], keys: Sequence[Any], index: list[int]) -> Any:
    return collate([keys[i] for i in index])


def _uneven_parts(count: int) -> tuple[list[int], list[list[int]]]:
    """Much code fails on one item, so a small batch has some repeated."""
    if count == 1:
        return [0, 0], [[0], [0]]
    whole = [i % count for i in range(max(count, 5))]
    cut = 2 * len(whole) // 5
    return whole, [whole[:cut], whole[cut:]]


def _single_items(count: int) -> tuple[list[int], list[list[int]]]:
    """A choice among items, as of the hardest, often falls alike in two parts, but never in parts of one item."""
    parts = [[i, i] for i in range(max(2, min(4, count // 2)))]
    return [i for part in parts for i in part], parts


def _full_parts(count: int) -> tuple[list[int], list[list[int]]]:
    """For a loss that takes one batch size only: two copies of a batch hold the same items as its doubled halves."""
    whole, half = list(range(count)), count // 2
    middle = whole[half : count - half]
    return whole, [whole[:half] * 2 + middle, whole[count - half :] * 2 + middle]


def _trial(subject: Subject, world: World, cutter: _Cutter, whole: list[int], parts: list[list[int]]) -> Trial:
    with subject.rehearsal(world) as rehearsal:

        def trace_of(index: list[int]) -> Trace:
            if cutter.sides:
                rehearsal.snapshot.replace_tensors(cutter.count, index)
            content, tracer = cutter.take(index), Tracer(subject.with_sites, in_detail=True)
            result = subject.rehearse(content, tracer)
            value = result.value if isinstance(result, Mean | Sum) else result
            return Trace(tracer.calls, value, count_items(content, len(index)), subject.with_sites).on_host()

        trial = Trial(rehearsal.run(partial(trace_of, whole), whole=True), [], sum(map(len, parts)) // len(whole))
        draws = {rehearsal.draws}
        for index in parts:
            trial.parts.append(rehearsal.run(partial(trace_of, index), whole=False))
            draws.add(rehearsal.draws)
        trial.tolerance = rehearsal.tolerance
        trial.ranks_summed = world.size if rehearsal.asked_by == "sum" else 0
        if not trial.follows_the_likeliest_rules():
            # Noise that is drawn item by item cannot be held steady, so another seed shows which numbers it reaches.
            trial.note_noise(rehearsal.run(partial(trace_of, whole), whole=True, seed=len(draws) - 1))
    return trial


def _dict_copied(part: Any) -> Any:
    return copy.copy(part) if isinstance(part, dict | UserDict) else part


def _cut_off(leaf: Any) -> Any:
    return leaf.detach().clone().requires_grad_(leaf.requires_grad).clone() if isinstance(leaf, Tensor) else leaf
