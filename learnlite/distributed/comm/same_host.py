"""A faster transport for ranks on one host: frames over Unix sockets, tensors through shared memory."""

import mmap
import os
import select
import socket
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import IO, Any

import torch
from torch import Tensor

from ...base.world import World
from .transport import INLINE_BYTES, Combine, Payload, RankFailure, Transport, as_tensor, copy_scaled, pack, unpack

SLOT_BYTES = 2**20
"""Tensors pass through in pieces of this size, which stay in the cache. Each rank has two slots."""
SPIN_SECONDS = 0.005
"""How long a rank polls before it sleeps: waking up costs more than a small model's exchange."""

_open: "weakref.WeakSet[SameHost]" = weakref.WeakSet()


def anonymous_file() -> IO[bytes]:
    """A file with no name, in memory on Linux, which vanishes with the last process that holds it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("learnlite"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class SameHost(Transport):
    """Every rank adds the same numbers in the same order, so their results are equal to the bit."""

    def __init__(self, gloo: Transport, peers: dict[int, socket.socket], memory: mmap.mmap, timeout: float) -> None:
        super().__init__(gloo.group)
        self.timeout, self.turn = timeout, 0
        self.peers = [(rank, peer, select.poll()) for rank, peer in sorted(peers.items())]
        for _, peer, poller in self.peers:
            peer.settimeout(None)
            poller.register(peer, select.POLLIN)
        self.slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, self.size, SLOT_BYTES)
        self.views: dict[tuple[int, torch.dtype, int], tuple[Tensor, ...]] = {}
        _open.add(self)

    def reduce(self, what: str, payload: Payload, combine: Combine) -> Payload:
        # One host has few ranks, and one round among all of them is the quickest.
        frames = self.swap(pack(what, payload))
        if len(payload) <= INLINE_BYTES and frames.count(frames[0]) == self.size:  # as most flags and checks are
            return combine([payload] * self.size)
        payloads: list[Payload] = []
        for rank, (length, head) in enumerate(unpack(frames)):
            if length > INLINE_BYTES:
                whole = bytearray(payload if rank == self.rank else length)
                self.broadcast(as_tensor(whole), rank)
            payloads.append(whole if length > INLINE_BYTES else head)
        return combine(payloads)

    def swap(self, frame: bytes) -> list[bytes]:
        """Every rank's frame. All frames have one length."""
        # The system calls also order memory: what a rank wrote before its frame, the others see after it.
        frames = [frame] * self.size
        try:
            for rank, peer, _ in self.peers:  # noqa: B007 (the error below names `rank`)
                peer.sendall(frame)
            for rank, peer, poller in self.peers:
                if not poller.poll(0):
                    self._wait(rank, poller)
                frames[rank] = peer.recv(len(frame), socket.MSG_WAITALL)
                if len(frames[rank]) < len(frame):
                    raise ConnectionResetError
        except OSError:
            raise RankFailure(f"rank {rank} has gone (it was killed, or exited)") from None
        return frames

    def broadcast(self, flat: Tensor, source: int) -> None:
        for piece in _pieces(flat):
            slot = self._next_slots(piece)[source]
            if self.rank == source:
                slot.copy_(piece)
            self._meet(flat)
            if self.rank != source:
                piece.copy_(slot)

    def add(self, flat: Tensor, scale: float = 1.0, flag: bool = False) -> bool:
        for piece in _pieces(flat):
            slots = self._next_slots(piece)
            copy_scaled(slots[self.rank], piece, scale)
            flag = self._meet(flat, flag)
            if self.size == 2 or piece.nbytes <= 2**15:
                add_up(slots, piece)
                continue
            # Each rank adds one slice, so that the work per rank does not grow with their number.
            own = slice(len(piece) * self.rank // self.size, len(piece) * (self.rank + 1) // self.size)
            add_up([slot[own] for slot in slots], slots[0][own])
            self._meet(flat)
            piece.copy_(slots[0])
        return flag

    def all_gather(self, rows: Tensor, own: Tensor) -> None:
        for piece, columns in zip(_pieces(own), rows.split(SLOT_BYTES // own.itemsize, 1)):
            slots = self._next_slots(piece)
            slots[self.rank].copy_(piece)
            self._meet(own)
            for row, slot in zip(columns, slots):
                row.copy_(slot)

    def reduce_scatter(self, own: Tensor, rows: Tensor, scale: float) -> None:
        width = SLOT_BYTES // own.itemsize // self.size
        for piece, columns in zip(own.split(width), rows.split(width, 1)):
            slots = [slot.view(self.size, -1) for slot in self._next_slots(columns)]
            torch.mul(columns, scale, out=slots[self.rank])
            self._meet(own)
            add_up([slot[self.rank] for slot in slots], piece)

    def new_memory(self, world: World, size: int) -> mmap.mmap | None:
        """Zeroed memory that all ranks share, or None if there is not enough. All ranks call this together."""
        return _new_memory(world, {rank: peer for rank, peer, _ in self.peers}, size)

    def abort(self) -> None:
        for _, peer, _ in self.peers:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        super().abort()

    def close(self) -> None:
        for _, peer, _ in self.peers:
            peer.close()

    def _next_slots(self, piece: Tensor) -> tuple[Tensor, ...]:
        """A slot per rank. The two sets take turns, so that a rank may write while another still reads."""
        self.turn ^= 1
        key = self.turn, piece.dtype, piece.numel()
        if key not in self.views:
            if len(self.views) > 256:
                self.views.clear()
            with torch.inference_mode(False):  # or a later call could not write to them
                self.views[key] = self.slots[self.turn, :, : piece.nbytes].view(piece.dtype).unbind()
        return self.views[key]

    def _meet(self, flat: Tensor, flag: bool = False) -> bool:
        """Wait for the other ranks, and say whether any has set `flag`."""
        plain, flagged = (pack("an exchange of tensors", flat.nbytes.to_bytes(8) + mark) for mark in (b"", b"!"))
        frames = self.swap(flagged if flag else plain)
        if frames.count(plain) + frames.count(flagged) < self.size:
            unpack(frames)
            raise RuntimeError("The ranks tried to exchange tensors of different sizes.")
        return flagged in frames

    def _wait(self, rank: int, poller: "select.poll") -> None:
        began = perf_counter()
        while not poller.poll(0):
            if perf_counter() - began < SPIN_SECONDS:
                os.sched_yield()  # with more ranks than cores, the one awaited gets to run
            elif not poller.poll(self.timeout * 1000):
                late = [str(other) for other, _, each in self.peers if other >= rank and not each.poll(0)]
                raise RankFailure(
                    f"rank {', '.join(late)} did not answer, and the wait timed out after {self.timeout:g} s"
                )
        self.waited += perf_counter() - began


def connect(world: World, gloo: Transport, timeout: float) -> Transport:
    """The same-host transport, or `gloo` unless every rank can set it up. All ranks call this together."""
    if not hasattr(select, "poll"):
        return gloo
    peers: dict[int, socket.socket] = {}
    address = None
    with ExitStack() as temporary:
        # The sockets listen in private folders, and only until all are connected.
        with suppress(OSError):
            listener = temporary.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(os.path.join(temporary.enter_context(tempfile.TemporaryDirectory()), "s"))
            listener.listen(world.size)
            address = listener.getsockname()
        addresses: list[Any] = world.gather(address, "the set-up of shared memory")
        with suppress(OSError):
            earlier = world.rank if all(addresses) else 0
            for rank in range(earlier):
                peer = socket.socket(socket.AF_UNIX)
                peer.connect(addresses[rank])
                peer.sendall(world.rank.to_bytes(4))
                peers[rank] = peer
        if world.any(not all(addresses) or len(peers) < world.rank):
            return gloo
        listener.settimeout(timeout)
        while len(peers) < world.size - 1:
            peer = listener.accept()[0]
            peers[int.from_bytes(peer.recv(4, socket.MSG_WAITALL))] = peer
    memory = _new_memory(world, peers, 2 * world.size * SLOT_BYTES)
    return gloo if memory is None else SameHost(gloo, peers, memory, timeout)


def _new_memory(world: World, peers: dict[int, socket.socket], size: int) -> mmap.mmap | None:
    """Rank 0 makes a file, and passes its descriptor to the others."""
    with ExitStack() as temporary:
        descriptor = None
        if world.rank == 0:
            with suppress(OSError):
                file = temporary.enter_context(anonymous_file())
                for start in range(0, size, SLOT_BYTES):  # so that a shortage shows now and not as a bus error later
                    os.pwrite(file.fileno(), bytes(SLOT_BYTES), start)
                descriptor = file.fileno()
        if not world.any(descriptor is not None):
            return None
        if descriptor is None:
            (descriptor,) = socket.recv_fds(peers[0], 1, 1)[1]
            temporary.callback(os.close, descriptor)
        else:
            for peer in peers.values():
                socket.send_fds(peer, [b"m"], [descriptor])
        return mmap.mmap(descriptor, size)


def _pieces(flat: Tensor) -> tuple[Tensor, ...]:
    return (flat,) if flat.nbytes <= SLOT_BYTES else flat.split(SLOT_BYTES // flat.itemsize)


def add_up(parts: Sequence[Tensor], total: Tensor) -> None:
    """Sum in the order of the ranks. `total` may be the first part."""
    torch.add(parts[0], parts[1], out=total)
    for part in parts[2:]:
        total.add_(part)


def _close_in_child() -> None:
    """A forked loader worker must not hold a dead rank's sockets open."""
    for transport in _open:
        transport.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
