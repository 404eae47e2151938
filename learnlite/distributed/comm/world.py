"""The world of a process group."""

import io
import os
import pickle
import socket
import traceback
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial, reduce
from itertools import chain, pairwise
from operator import add, or_
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...base.device import keeps_numbers, own_backend
from ...base.swapping import swapped
from ...base.torch_private import default_store, unwatched
from ...base.world import NeedsOtherRanks, Number, World
from . import same_host
from .device_link import DeviceLink, default_backend_for
from .messages import as_bytes, dumps
from .transport import Combine, Payload, RankFailure, Transport, new_gloo_group

T = TypeVar("T")
DEFAULT_TIMEOUT = 1800.0
PIECES = 16
"""`collect` sends a rank's values in so many pieces, so that their pickles take little memory."""


class GroupWorld(World):
    """Host data goes over a transport of this world's own, and GPU data over `device_group`."""

    made = 0  # so far in this process, and so the same on all ranks

    def __init__(self, device: torch.device, timeout: float) -> None:
        super().__init__(device)
        GroupWorld.made += 1
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        # A group of its own can be broken after an error, and the next fit still has the default one.
        self.host_group: Any = new_gloo_group(timeout)
        self.device_group: Any = self.host_group
        self.link: DeviceLink | None = None
        self.transport = Transport(self.host_group)
        self.waiting_for = "the start of work"
        self.failure: BaseException | None = None
        self.before_exchange: Callable[[], None] | None = None  # sharded ranks serve each other while they wait

    @property
    def waited(self) -> float:  # type: ignore[override]
        return self.transport.waited

    def find_neighbours(self, shared_memory: bool) -> None:
        """Learn which ranks share this host, and use shared memory if all do."""
        network = os.stat(path).st_ino if os.path.exists(path := "/proc/self/ns/net") else 0
        hosts = self.gather((socket.gethostname(), network), "the start of work")
        self.neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        self.local_rank = self.neighbours.index(self.rank)
        if not self.any(not shared_memory) and 1 < len(self.neighbours) == self.size:
            self.transport = same_host.connect(self, self.transport, self.timeout)

    def use(self, device: torch.device) -> None:
        """Compute on `device` from now on. All ranks call this together."""
        self.device, backend = device, default_backend_for(device)
        if self.size > 1 and backend == own_backend(device):
            self.link = DeviceLink(self, self.host_group, self.timeout)
            self.device_group = self.link.group
        elif device.type != "cpu" and backend != "gloo":
            self.device_group = dist.group.WORLD

    def sum(self, value: Any) -> Any:
        if self.alone:
            return super().sum(value)
        self.asked_by = "sum"
        if isinstance(value, Tensor):
            with unwatched():  # the trace of a loss must be the same as where the loss is rehearsed alone
                return _Sum.apply(value, self, self.standing_in)
        return pickle.loads(self._reduce(dumps(value * 0 if self.standing_in else value), "world.sum", _add_objects))

    def gather(self, value: T, what: str = "world.gather") -> list[T]:
        pickles = io.BytesIO(self._reduce(dumps(value), what, b"".join))
        return [pickle.load(pickles) for _ in range(self.size)]

    def broadcast(self, value: T, source: int = 0, what: str = "world.broadcast") -> T:
        payload = self._reduce(dumps(value) if self.rank == source else b"", what, partial(max, key=len))
        return value if self.rank == source else pickle.loads(payload)

    def collect(self, values: list[T], what: str) -> list[list[T]]:
        self.barrier(what)
        if self.rank > 0:
            edges = [len(values) * piece // PIECES for piece in range(PIECES + 1)]
            for start, end in pairwise(edges):
                self.transport.hand_over(0, what, dumps(values[start:end]))
            return []
        ranks = [values]
        for rank in range(1, self.size):
            pieces = (pickle.loads(self.transport.hand_over(rank, what)) for _ in range(PIECES))
            ranks.append(list(chain.from_iterable(pieces)))
        return ranks

    def on_rank_0(self, fn: Callable[[], T], what: str) -> T:
        result: Any = None
        if self.rank == 0:
            # With the default group out of sight, a library such as torchmetrics does not wait for the others.
            with swapped(self, "alone", True), swapped(dist.group, "WORLD", None):
                result = fn()
        return self.broadcast(result, what=what)

    def union(self, bits: int, what: str) -> int:
        return int.from_bytes(self._reduce(_bit_field(bits), what, _unite_bits))

    def sum_numbers(self, amounts: Sequence[Number], what: str, on_host: int = 1) -> Sequence[Number]:
        floats: Any = amounts[:on_host] if self.keeps_numbers_on_device else amounts
        totals: list[Number] = []
        if floats:
            totals += array("d", self._reduce(array("d", floats).tobytes(), what, _add_floats))
        if len(totals) < len(amounts):
            rest = [x if isinstance(x, Tensor) else _on_device(float(x), self.device) for x in amounts[on_host:]]
            totals += self.add(torch.stack(rest)).unbind()
        return totals

    @property
    def keeps_numbers_on_device(self) -> bool:
        """Whether losses and counts are summed where they are, because reading them would stall the host."""
        return keeps_numbers(self.device)

    def add(self, flat: Tensor, scale: float = 1.0) -> Tensor:
        self._begin("a sum of tensors")
        if flat.is_cpu:
            self.transport.add(flat, scale)
        else:
            dist.all_reduce(flat if scale == 1 else flat.mul_(scale), group=self.device_group)
        return flat

    def share(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite `tensors` with those of rank `source`, in one message."""
        if not tensors:
            return
        self._begin(f"rank {source}'s weights or buffers")
        parts = [as_bytes(t.to(self.device)) for t in tensors]
        flat = torch.cat(parts)
        if flat.is_cpu:
            self.transport.broadcast(flat, source)
        else:
            dist.broadcast(flat, source, self.device_group)
        if self.rank == source:
            return
        for tensor, part in zip(tensors, flat.split([len(p) for p in parts])):
            tensor.data.copy_(part.clone().view(tensor.dtype).view(tensor.shape))

    def fail(self, error: BaseException) -> BaseException:
        if self.failure is not None:
            return error
        if lost := self._why_lost(error):
            report = f"Rank {self.rank} was waiting for {self.waiting_for}, but {lost}."
        else:
            trace = "".join(traceback.format_exception(error))
            report = f"Rank {self.rank} raised {type(error).__name__}: {error}\n\n{trace}"
        with suppress(RuntimeError):  # the first report is the cause; the store may have gone with rank 0
            report = default_store().compare_set(f"learnlite/failure/{self.host_group.group_name}", "", report).decode()
        if self.link and not lost:
            self.link.drain()
        self.transport.abort()
        self.failure = RankFailure(report) if lost else error
        return self.failure

    def _why_lost(self, error: BaseException) -> str | None:
        """None if the error is this rank's own, and no sign that another has failed."""
        text = str(error)
        if self.link and self.link.broken.is_set() and "communicator was aborted" in text:
            return "another rank has gone (it was killed, or exited)"
        if isinstance(error, RankFailure | dist.DistError) or (type(error) is RuntimeError and "gloo/" in text):
            return f"the wait timed out after {self.timeout:g} s" if "Timed out" in text else text
        return None

    def _begin(self, what: str) -> None:
        if self.alone:
            raise NeedsOtherRanks(what)
        if self.failure is not None:
            raise RankFailure(f"The ranks cannot meet for {what}: the fit has failed.")
        self.waiting_for = what
        if self.before_exchange:
            self.before_exchange()

    def _reduce(self, payload: bytes, what: str, combine: Combine) -> Payload:
        self._begin(what)
        return self.transport.reduce(what, payload, combine)


@lru_cache(maxsize=16)
def _on_device(number: float, device: torch.device) -> Tensor:
    """Most of these numbers are the same at each step, and each would cost a kernel."""
    return torch.full((), number, dtype=torch.float64, device=device)


def _bit_field(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8)


def _unite_bits(payloads: Sequence[Payload]) -> bytes:
    return _bit_field(reduce(or_, map(int.from_bytes, payloads)))


def _add_floats(payloads: Sequence[Payload]) -> bytes:
    columns = zip(*[array("d", payload) for payload in payloads])
    return array("d", map(sum, columns)).tobytes()


def _add_objects(payloads: Sequence[Payload]) -> bytes:
    return dumps(reduce(add, map(pickle.loads, payloads)))


class _Sum(torch.autograd.Function):
    """Each rank's loss depends on each rank's part, so the gradients are summed as well."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, world: GroupWorld, standing_in: bool) -> Tensor:
        ctx.world, ctx.standing_in = world, standing_in
        world.sums_gradients |= ctx.needs_input_grad[0]
        own = value.to(
            torch.int64 if value.dtype == torch.bool else value.dtype, memory_format=torch.contiguous_format, copy=True
        )
        world.add((own.zero_() if standing_in else own).view(-1))
        return own

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient, ctx.world, ctx.standing_in), None, None


@contextmanager
def joined(device: torch.device, shared_memory: bool, timeout: float = DEFAULT_TIMEOUT) -> Iterator[GroupWorld]:
    """The default group's world. No rank leaves the block before all have finished it, or one has failed."""
    world = GroupWorld(device, timeout)
    try:
        world.find_neighbours(shared_memory)
        world.use(device)
        yield world
        world.barrier("the end of work")
    except BaseException as error:
        if (cause := world.fail(error)) is error:
            raise
        raise cause from None
    finally:
        if world.link:
            world.link.close(world.failure is not None)
        world.transport.close()
        dist.destroy_process_group(world.host_group)
