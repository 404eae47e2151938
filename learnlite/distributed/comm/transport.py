"""The three operations that a world is built on, over a gloo group."""

import os
import struct
from contextlib import ExitStack, suppress
from datetime import timedelta
from time import perf_counter

import torch
import torch.distributed as dist
from torch import Tensor

INLINE_BYTES = 152
_FRAME = struct.Struct(f"<96sq{INLINE_BYTES}s")


class RankFailure(RuntimeError):
    """Another rank raised, died or did not answer in time."""


def pack(what: str, payload: bytes) -> bytes:
    """A frame: what this rank waits for, and a payload's length and beginning."""
    return _FRAME.pack(what.encode(), len(payload), payload)


def unpack(frames: list[bytes]) -> list[tuple[int, bytes]]:
    """Each rank's payload length and beginning, provided that all wait for the same thing."""
    ranks = [_FRAME.unpack(frame) for frame in frames]
    for rank, (what, _, _) in enumerate(ranks):
        if what != ranks[0][0]:
            first, other = (text.rstrip(b"\0").decode(errors="replace") for text in (ranks[0][0], what))
            raise RuntimeError(
                f"The ranks are out of step: rank 0 waits for {first}, and rank {rank} for {other}. All must "
                "train the same layers and make the same collective calls; for work on one rank, pass local=True."
            )
    return [(length, head[:length]) for _, length, head in ranks]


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

    def swap(self, frame: bytes) -> list[bytes]:
        """Every rank's frame. All frames have one length."""
        # Gloo's own gather goes through a worker thread, and takes a round per rank.
        # Here row `i` is the frame of rank `rank + i`, and each round doubles the rows known.
        rows = torch.frombuffer(bytearray(frame * self.size), dtype=torch.uint8).view(self.size, -1)
        began = perf_counter()
        known = 1
        while known < self.size:
            new = min(known, self.size - known)
            receiving = self.group.recv([rows[known : known + new]], (self.rank + known) % self.size, 0)
            self.group.send([rows[:new]], (self.rank - known) % self.size, 0).wait()
            receiving.wait()
            known += new
        self.waited += perf_counter() - began
        frames = [row.tobytes() for row in rows.numpy()]
        return frames[-self.rank :] + frames[: -self.rank]

    def broadcast(self, flat: Tensor, source: int) -> None:
        """Overwrite a flat tensor with that of `source`."""
        dist.broadcast(flat, source, self.group)

    def add(self, flat: Tensor, scale: float = 1.0) -> None:
        """Overwrite a flat tensor with the sum over ranks of `scale` times it."""
        dist.all_reduce(flat if scale == 1 else flat.mul_(scale), group=self.group)

    def abort(self) -> None:
        """Break the connections, so that whatever the other ranks wait for fails at once."""
        # Gloo has no call for this, but it closes every connection of a group once a wait times out.
        for peer in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                self.group.recv([torch.empty(1)], peer, 2**20).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Free what the transport holds."""
