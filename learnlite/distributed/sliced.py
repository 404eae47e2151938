"""A faster update for CPU ranks on one host: each sums, and updates, only its own slice of the weights.

It stands in for the exchange of gradients and Adam's step together, and but for `Accumulate` gives the same bits.
The weights stay each rank's own. Adam's moments move to shared memory, so every rank has all of them even if another
dies; if that happens in mid-update, the dead rank's slice misses that one update.
Whole gradients never exist, so this serves only while no code of the user's could look at them or at the moments.
"""

import mmap
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..base import torch_private as private
from ..callbacks.averaging import EMA
from ..callbacks.trackers import StopOnNaN
from ..loop.events import BATCH_EVENTS
from ..loop.groups import parameters_of
from ..loop.steps import Step
from .comm.same_host import SameHost, add_up
from .comm.world import GroupWorld

if TYPE_CHECKING:
    from ..loop.run import Run

MIN_UPDATES = 32
"""In a shorter stretch of training, setting up the memory would cost more than it saves."""
ALIGNMENT = 64
"""Slices start at multiples of this many values, so the kernel's vectors fall as they do in a whole tensor."""
BLOCK_BYTES = 2**19
"""A rank goes through its slice in blocks that stay in the cache."""
MOMENTS = ("exp_avg", "exp_avg_sq")
DURING_TRAINING = (*BATCH_EVENTS, "on_flush")


def is_worthwhile(run: "Run", trainable: Collection[Tensor]) -> bool:
    """Whether this rank could slice the updates from now until the next validation, with nobody able to tell."""
    learn, state = run.learn, run.state
    callbacks = {type(callback) for event in DURING_TRAINING for callback, _ in run.events.hooks[event]}
    if not all(kind.__module__.startswith("learnlite.") for kind in callbacks):
        return False
    if any(type(callback) not in (EMA, StopOnNaN) for callback, _ in run.events.hooks["on_backward_end"]):
        return False  # as `ClipGrad` does, such a hook reads the gradients
    if (learn.step is not None and type(learn.step) is not Step) or learn.amp_dtype == torch.float16:
        return False
    lengths = [state.validate_every, state.n_steps, state.n_batches and state.n_batches // run.optimizers.accumulate]
    if any(length is not None and length < MIN_UPDATES for length in lengths):
        return False
    held = {p for p in parameters_of(learn.opt) if p.requires_grad}
    one_type = len({p.dtype for p in held}) == 1 and next(iter(held)).dtype in (torch.float32, torch.float64)
    return private.is_plain_fused_adam(learn.opt) and held == set(trainable) and one_type and all(map(_is_dense, held))


@dataclass
class _Block:
    """Pieces of one parameter group's tensors, next to each other in this rank's slice."""

    group: dict[str, Any]
    start: int
    end: int = 0
    parts: list[Tensor] = field(default_factory=list)  # each rank's gradient of the whole block
    weights: list[Tensor] = field(default_factory=list)
    sums: list[Tensor] = field(default_factory=list)  # of the ranks' gradients
    means: list[Tensor] = field(default_factory=list)
    squares: list[Tensor] = field(default_factory=list)
    steps: list[Tensor] = field(default_factory=list)


class SlicedAdam:
    """Shared memory holds a row of gradients per rank, and a row per moment. Row 0 also takes the sum, and then the
    new weights. All ranks call each method but `release` together.
    """

    def __init__(self, opt: torch.optim.Optimizer, world: GroupWorld) -> None:
        self.opt, self.world = opt, world
        self.groups = {p: group for group in opt.param_groups for p in group["params"] if p.requires_grad}
        self.weights = list(self.groups)
        starts = list(accumulate((_aligned(p.numel()) for p in self.weights), initial=0))
        self.starts, self.length, self.dtype = dict(zip(self.weights, starts)), starts[-1], self.weights[0].dtype
        self.low, self.high = (_aligned(self.length * rank // world.size) for rank in (world.rank, world.rank + 1))
        self.memory: mmap.mmap | None = None
        self.unused: list[int] | None = None  # the parameters that the plan leaves out
        self.blocks: list[_Block] = []
        self.steps: list[Tensor] = []
        self.stale: list[Tensor] = []  # the pieces of this rank's weights that other ranks update
        self.published: list[Tensor] = []  # where they put them
        self.marks = self._marks()
        self.updates = 0

    def start(self) -> bool:
        """Move the moments to shared memory. False, with nothing changed, if there is too little."""
        world = self.world
        assert isinstance(world.transport, SameHost)
        self.memory = world.transport.new_memory(world, (world.size + 2) * self.length * self.dtype.itemsize)
        if self.memory is None:
            return False
        self.rows = torch.frombuffer(self.memory, dtype=self.dtype).view(-1, self.length)
        self.outbox = [self._shared(world.rank, p) for p in self.weights]
        for p in self.weights:
            if self.opt.state.get(p) and self.low <= self.starts[p] < self.high:
                for row, name in enumerate(MOMENTS, world.size):
                    self._shared(row, p).copy_(self.opt.state[p][name])
        world.barrier("the optimizer's state")  # a rank that fails before this leaves the others theirs
        for p in filter(self.opt.state.get, self.weights):
            self.opt.state[p].update(self._moments(p))
        return True

    def release(self) -> None:
        """Give the optimizer moments of its own again."""
        assert self.memory is not None
        for state in filter(None, map(self.opt.state.get, self.weights)):
            for name in MOMENTS:
                state[name] = state[name].clone()
            self.memory.madvise(mmap.MADV_DONTNEED)  # this rank holds few pages twice; the others keep theirs

    def update(self) -> bool:
        """Sum the gradients, and step. False, with nothing done, if the ranks must take the usual way."""
        world, unused = self.world, []
        # The exchange before backward has shown that no rank still reads the weights of the last update.
        for index, (p, outbox) in enumerate(zip(self.weights, self.outbox)):
            if p.grad is None or p.grad.is_sparse:
                unused.append(index)
                outbox.zero_()
            else:
                torch.mul(p.grad, 1 / world.size, out=outbox)
        if (unused_by_all := self._agree(unused)) is None:
            return False
        if unused_by_all != self.unused:
            self._plan(unused_by_all)
        with torch.no_grad():
            private.count_steps(self.opt, self.steps)
            for block in self.blocks:
                add_up(block.parts, block.parts[0])
                private.fused_adam(
                    self.opt, block.group, block.weights, block.sums, block.means, block.squares, block.steps
                )
                private.copy_all(block.sums, block.weights)
            world.barrier("the other ranks' slices of the weights")
            private.copy_all(self.stale, self.published)
        self.marks = self._marks()
        self.updates += 1
        return True

    def _agree(self, unused: list[int]) -> list[int] | None:
        """The parameters that no rank has used. None if a rank's weights or settings have gone their own way."""
        plain = private.is_plain_fused_adam(self.opt) and self.marks == self._marks()
        plain = plain and all(self.weights[index].grad is None for index in unused)
        settings = [
            (group["lr"], *group["betas"], group["eps"], group["weight_decay"]) for group in self.opt.param_groups
        ]
        if not self.world.all_equal(hash((plain, *settings, *unused)), "the gradients"):
            ranks = self.world.gather((plain, settings, unused), "the gradients")
            plain = all(rank[:2] == (True, settings) for rank in ranks)
            unused = sorted(set(unused).intersection(*(rank[2] for rank in ranks)))
        return unused if plain and len(unused) < len(self.weights) else None

    def _plan(self, unused: list[int]) -> None:
        """List what an update of the other parameters has to do."""
        left_out = set(unused)
        self.unused, self.blocks, self.steps = unused, [], []
        self.stale, self.published = [], []
        size = BLOCK_BYTES // self.dtype.itemsize
        for index, p in enumerate(self.weights):
            if index in left_out:
                continue
            state, (low, high) = self._state_of(p), self._own_part(p)
            self.steps.append(state["step"])
            weights, sums = _flat(p.detach()), _flat(self._shared(0, p))
            means, squares = (_flat(state[name]) for name in MOMENTS)
            for others in slice(0, low), slice(high, p.numel()):
                if others.stop > others.start:
                    self.stale.append(weights[others])
                    self.published.append(sums[others])
            for start in range(low, high, size):
                end = min(high, start + size)
                block = self._block_for(self.groups[p], self.starts[p] + start, self.starts[p] + end, size)
                block.weights.append(weights[start:end])
                block.sums.append(sums[start:end])
                block.means.append(means[start:end])
                block.squares.append(squares[start:end])
                block.steps.append(state["step"])
        for block in self.blocks:
            block.parts = list(self.rows[: self.world.size, block.start : block.end])

    def _block_for(self, group: dict[str, Any], start: int, end: int, size: int) -> _Block:
        if not self.blocks or self.blocks[-1].group is not group or end - self.blocks[-1].start > size:
            self.blocks.append(_Block(group, start))
        self.blocks[-1].end = end
        return self.blocks[-1]

    def _state_of(self, p: Tensor) -> dict[str, Any]:
        """As in Adam's own step, a parameter gets its state with its first gradient."""
        state = self.opt.state[p]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update(self._moments(p))
        return state

    def _moments(self, p: Tensor) -> dict[str, Tensor]:
        return {name: self._shared(row, p) for row, name in enumerate(MOMENTS, self.world.size)}

    def _shared(self, row: int, p: Tensor) -> Tensor:
        """A tensor like `p` in a row. Its storage is no larger, or a checkpoint would save the whole memory."""
        offset = (row * self.length + self.starts[p]) * self.dtype.itemsize
        flat = torch.frombuffer(self.memory, dtype=self.dtype, count=p.numel(), offset=offset)
        return flat.as_strided(p.shape, p.stride())

    def _own_part(self, p: Tensor) -> tuple[int, int]:
        low, high = (min(max(0, edge - self.starts[p]), p.numel()) for edge in (self.low, self.high))
        return low, high

    def _marks(self) -> list[tuple[int, int]]:
        """These change if a model writes to its own weights, which may then differ between ranks."""
        return [(p.data_ptr(), private.version_of(p)) for p in self.weights]


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def _is_dense(p: Tensor) -> bool:
    return p.numel() > 0 and (p.is_contiguous() or p.is_contiguous(memory_format=torch.channels_last))


def _flat(dense: Tensor) -> Tensor:
    """Its values, in the order in which they lie in memory."""
    return dense.as_strided([dense.numel()], [1])
