"""The operations that a world is built on, over a gloo group."""

import os
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from time import perf_counter

import torch
import torch.distributed as dist
from torch import Tensor

INLINE_BYTES = 152
DIRECT_BYTES = 2**20
"""Up to this size, a sum is quicker straight from rank to rank than through gloo's own."""
SUM_TAG = 1
_FRAME = struct.Struct(f"<96sq{INLINE_BYTES}s")
_OUT_OF_STEP = "\x01"  # what a set of ranks waits for, once two of them are found to disagree

Payload = bytes | bytearray
Combine = Callable[[Sequence[Payload]], Payload]
"""Makes one payload from those of consecutive ranks. It may be given its own results again."""


class RankFailure(RuntimeError):
    """Another rank raised, died or did not answer in time."""


def pack(what: str, payload: Payload) -> bytes:
    """A frame: what this rank waits for, and a payload's length and beginning."""
    return _FRAME.pack(what.encode(), len(payload), payload)


def unpack(frames: list[bytes]) -> list[tuple[int, bytes]]:
    """Each rank's payload length and beginning, provided that all wait for the same thing."""
    ranks = [_FRAME.unpack(frame) for frame in frames]
    for rank, (what, _, _) in enumerate(ranks):
        if what != ranks[0][0]:
            raise RuntimeError(
                f"The ranks are out of step: rank 0 waits for {_text(ranks[0][0])}, and rank {rank} for {_text(what)}. "
                "All must train the same layers and make the same collective calls; for work on one rank, pass "
                "local=True."
            )
    return [(length, head[:length]) for _, length, head in ranks]


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")


def new_gloo_group(timeout: float) -> dist.ProcessGroup:
    """A group of all ranks, whose threads never push a running thread off its core.

    Gloo's I/O thread spins on a lock that the sender holds. If it has displaced the sender to do so,
    as happens when all cores are busy, a message takes milliseconds. New threads inherit the policy.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # Linux only, and only a gain in speed
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))


class Transport:
    """Moves CPU data between all ranks. `waited` adds up the seconds spent waiting for them."""

    waited = 0.0

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.paired = 2 * self.size - 2 ** self.size.bit_length()  # so that a power of two is left
        self.partners = _partners(self.rank, self.size, self.paired)
        self.outgoing, self.incoming = bytearray(_FRAME.size), bytearray(_FRAME.size)
        self.frame_tensors = as_tensor(self.outgoing), as_tensor(self.incoming)

    def reduce(self, what: str, payload: Payload, combine: Combine) -> Payload:
        """All ranks' payloads combined in rank order, the same on each, provided that all wait for `what`."""
        began = perf_counter()
        agreed, result = self._reduce_in_rounds(what, payload, combine)
        if agreed == _OUT_OF_STEP:  # every rank knows it by now, and they find out who differs
            _, frames = self._reduce_in_rounds("", pack(what, b""), b"".join)
            unpack([bytes(frames[i : i + _FRAME.size]) for i in range(0, len(frames), _FRAME.size)])
        self.waited += perf_counter() - began
        return result

    def hand_over(self, peer: int, what: str, payload: Payload = b"") -> Payload:
        """Give `peer` a payload, and return its own. The ranks must have agreed on `what` before."""
        began = perf_counter()
        _, theirs = self._trade(peer, what, payload)
        self.waited += perf_counter() - began
        return theirs

    def broadcast(self, flat: Tensor, source: int) -> None:
        """Overwrite a flat tensor with that of `source`."""
        dist.broadcast(flat, source, self.group)

    def add(self, flat: Tensor, scale: float = 1.0, flag: bool = False) -> bool:
        """Overwrite a flat tensor with the sum over ranks of `scale` times it. Say if any rank's `flag` is set."""
        if flat.nbytes > DIRECT_BYTES:
            dist.all_reduce(flat if scale == 1 else flat.mul_(scale), group=self.group)
            return self.add(flat[:0], flag=flag)
        own = flat.new_empty(len(flat) + 1)
        copy_scaled(own[:-1], flat, scale)
        own[-1] = flag
        own = self._add_in_rounds(own)
        flat.copy_(own[:-1])
        return bool(own[-1])

    def all_gather(self, rows: Tensor, own: Tensor) -> None:
        """Fill row `r` of `rows` with the flat `own` of rank `r`."""
        rows[self.rank].copy_(own)
        for work in [dist.broadcast(row, rank, self.group, async_op=True) for rank, row in enumerate(rows)]:
            work.wait()

    def reduce_scatter(self, own: Tensor, rows: Tensor, scale: float) -> None:
        """Fill `own` with the sum over ranks of `scale` times this rank's row of `rows`."""
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=self.group)
        torch.sum(received.mul_(scale), 0, out=own)

    def abort(self) -> None:
        """Break the connections, so that whatever the other ranks wait for fails at once."""
        # Gloo has no call for this, but it closes every connection of a group once a wait times out.
        for peer in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                self.group.recv([torch.empty(1)], peer, 2**20).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Free what the transport holds."""

    def _reduce_in_rounds(self, what: str, payload: Payload, combine: Combine) -> tuple[str, Payload]:
        """Recursive doubling. Gloo's own collectives go through a worker thread, and cannot tell a mismatch."""
        for peer in self.partners:
            same, theirs = self._trade(peer, what, payload)
            if same and what != _OUT_OF_STEP:
                payload = combine([payload, theirs] if self.rank < peer else [theirs, payload])
            else:
                what, payload = _OUT_OF_STEP, b""
        if self.rank >= self.paired:
            return what, payload
        if self.rank % 2:
            same, payload = self._trade(self.rank - 1, what, b"")
            return what if same else _OUT_OF_STEP, payload
        self._trade(self.rank + 1, what, payload)
        return what, payload

    def _add_in_rounds(self, own: Tensor) -> Tensor:
        theirs = torch.empty_like(own)
        for peer in self.partners:
            self._send_and_receive(peer, own.view(torch.uint8), theirs.view(torch.uint8), SUM_TAG)
            own.add_(theirs)
        if self.rank >= self.paired:
            return own
        self._send_and_receive(self.rank ^ 1, own.view(torch.uint8), theirs.view(torch.uint8), SUM_TAG)
        return theirs if self.rank % 2 else own  # the even rank of a pair has the sum

    def _send_and_receive(self, peer: int, outgoing: Tensor, incoming: Tensor, tag: int = 0) -> None:
        receiving = self.group.recv([incoming], peer, tag)
        self.group.send([outgoing], peer, tag).wait()
        receiving.wait()

    def _trade(self, peer: int, what: str, payload: Payload) -> tuple[bool, Payload]:
        """Whether `peer` waits for the same thing, and its payload. One too long for the frame follows it."""
        self.outgoing[:] = pack(what, payload)
        self._send_and_receive(peer, *self.frame_tensors)
        their_what, length, head = _FRAME.unpack(self.incoming)
        theirs, pending = head[:length], []
        if length > INLINE_BYTES:
            theirs = bytearray(length)
            pending.append(self.group.recv([as_tensor(theirs)], peer, 0))
        if len(payload) > INLINE_BYTES:
            pending.append(self.group.send([as_tensor(bytearray(payload))], peer, 0))
        for each in pending:
            each.wait()
        return self.outgoing.startswith(their_what), theirs


def _partners(rank: int, size: int, paired: int) -> list[int]:
    """Whom `rank` trades with in each round. The lowest `paired` ranks form pairs, whose even rank goes on."""
    first = [rank ^ 1] if rank < paired else []
    going_on = [*range(0, paired, 2), *range(paired, size)]
    if rank not in going_on:
        return first
    return first + [going_on[going_on.index(rank) ^ (1 << bit)] for bit in range(size.bit_length() - 1)]


def copy_scaled(target: Tensor, source: Tensor, scale: float) -> None:
    """Whole numbers take no scale."""
    if scale == 1:
        target.copy_(source)
    else:
        torch.mul(source, scale, out=target)


def as_tensor(buffer: bytearray) -> Tensor:
    """The same memory."""
    return torch.frombuffer(buffer, dtype=torch.uint8)
