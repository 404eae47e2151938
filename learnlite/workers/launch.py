"""Run work on new ranks: a learner's, whose state comes back, or any function."""

import inspect
import pickle
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from ..base.device import check_gpu, gpu, gpu_count
from ..base.memory import collector_paused
from ..base.signals import handling
from ..distributed.comm.world import DEFAULT_TIMEOUT
from ..distributed.launch import group
from ..distributed.launch.launchers import LOOPBACK, Launch, require_groups
from .calls import shared_objects
from .environment import Environment
from .pool import Pool
from .rank import Task
from .serialize import Serializer
from .template import preload_libraries
from .unpicklable import find_unpicklable
from .write_back import find_objects, write_back

T = TypeVar("T")
UNPICKLABLE = TypeError, AttributeError, RuntimeError, ValueError, pickle.PicklingError


def launch(
    fn: Callable[..., T], nprocs: int, *, nnodes: int = 1, node_rank: int = 0, master: str | None = None
) -> list[T]:
    """Run `fn()` on `nprocs` new ranks of this node, in one process group, and return each one's result.

    If `fn` needs an argument, it gets the rank. For several nodes, run this on each, with its
    `node_rank` and the same `master="host:port"` of node 0. Rank `r` of a node uses GPU `r`, if there are GPUs.
    """
    if nprocs < 1 or not 0 <= node_rank < nnodes:
        raise ValueError(
            f"launch needs nprocs of 1 or more, and node_rank below nnodes; got {nprocs}, {node_rank} and {nnodes}."
        )
    host, _, port = (master or LOOPBACK).partition(":")
    if (nnodes > 1 and not master) or not (port or "0").isdecimal():
        raise ValueError(f'With several nodes, pass master="host:port", the address of node 0; got {master!r}.')
    require_groups()
    gpus: list[int | None] = [i if gpu_count() else None for i in range(nprocs)]
    check_gpu(nprocs - 1)
    launches = [
        Launch("launch", node_rank * nprocs + i, nnodes * nprocs, i, host, int(port or 29500), one_node=nnodes == 1)
        for i in range(nprocs)
    ]
    parameters = () if inspect.isbuiltin(fn) else inspect.signature(fn).parameters.values()
    wants_rank = any(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters
    )
    return _run(
        (lambda: fn(group.rank_distrib())) if wants_rank else fn, launches, gpus, {"fn": fn}, [], [], DEFAULT_TIMEOUT
    )


def run_on_workers(
    work: Callable[[], T],
    gpus: Sequence[int | None],
    named: dict[str, Any],
    roots: Sequence[Any],
    fixed: Sequence[Any],
    timeout: float,
) -> T:
    """Run `work` on one rank per entry of `gpus`, and return rank 0's result.

    However it ends, the state under `roots`, short of `fixed`, comes back into the same objects.
    `named` is where to look for whatever cannot be sent. A rank may go `timeout` seconds without progress.
    """
    launches = [Launch("workers", i, len(gpus), i, LOOPBACK, 0, one_node=True) for i in range(len(gpus))]
    return _run(work, launches, gpus, named, *find_objects(roots, fixed), timeout)[0]


def _run(
    work: Callable[[], T],
    launches: list[Launch],
    gpus: Sequence[int | None],
    named: dict[str, Any],
    mutable: list[Any],
    kept: list[Any],
    timeout: float,
) -> list[T]:
    with ExitStack() as stack:
        pool = Pool(stack, timeout)
        file, path = pool.new_file()
        serializer = Serializer(file, unparking=bool(mutable))
        with collector_paused():
            try:
                serializer.dump((work, mutable))
            except UNPICKLABLE as error:
                raise TypeError(
                    f"{find_unpicklable(named) or 'The work'} cannot be sent to the ranks: {error}. "
                    "Create it on the ranks instead, e.g. in on_train_begin or at first use."
                ) from error
            kept = kept + serializer.code
            serializer.dump(kept)
            start = serializer.finish()
        pool.shared = shared_objects(mutable, kept)
        # NCCL refuses two ranks on one GPU.
        backend = "gloo" if None in gpus or len(set(gpus)) < len(gpus) else group.default_backend(gpu(0))
        shared = backend, Environment(), path, start
        preload_libraries(serializer.modules, timeout)
        pool.start([Task(launch, len(gpus), index, *shared) for launch, index in zip(launches, gpus)])

        received: list[int] = []
        for number in signal.SIGINT, signal.SIGTERM:
            stack.enter_context(handling(number, partial(_pass_on, number, received, pool)))
        try:
            pool.wait()
        except (Exception, SystemExit) as error:  # as from a signal handler of the caller's
            pool.stop_for(error)
            pool.wait()
        states = []
        if mutable or not (pool.failed or pool.error or received):
            for worker in pool.workers:
                if worker.has_state and not worker.dead and (state := pool.fetch(worker)):
                    states.append(state)
                    if mutable:  # the first rank that can still tell
                        break
        pool.kill()  # their memory, and that of the work, makes room for what comes back
        file.truncate(0)
        results = [write_back(*state, mutable, kept) for state in states]
        if received:
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
        if pool.error:
            raise pool.error
        if pool.failed:
            first = min(pool.failed, key=lambda worker: bool(worker.failure and worker.failure.secondary))
            raise first.failure.rebuild(first.rank, kept) if first.failure else first.exit_error()
        return results


def _pass_on(number: int, received: list[int], pool: Pool) -> None:
    """The first signal goes to the ranks, which stop in good order. A second interrupt ends them at once."""
    if received and number == signal.SIGINT:
        raise KeyboardInterrupt
    received.append(number)
    pool.signals.append(number)
