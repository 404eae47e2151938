"""The default process group: joining it, leaving it, and simple coordination outside a fit."""

import atexit
import importlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...base.device import check_gpu
from ...base.torch_private import default_store
from ..comm.world import GroupWorld, RankFailure, joined
from .launchers import Launch, detect, loopback_interface
from .rendezvous import meet

T = TypeVar("T")
_calls: Counter[str] = Counter()


def in_launch() -> bool:
    """Whether this process is a rank already."""
    return dist.is_initialized() or detect() is not None


def rank_distrib() -> int:
    """This process's global rank; 0 outside a launcher."""
    if dist.is_initialized():
        return dist.get_rank()
    launch = detect()
    return launch.rank if launch else 0


def num_distrib() -> int:
    """The number of ranks; 0 outside a launcher."""
    if dist.is_initialized():
        return dist.get_world_size()
    launch = detect()
    return launch.size if launch else 0


def choose_gpu(gpu: int | None) -> torch.device:
    """Make `gpu`, or else the local rank's, the current GPU. Without CUDA, this is the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if count == 1 and in_launch():  # the launcher has chosen for this rank
        gpu = 0
    elif gpu is None:
        gpu = local_rank()
    if gpu is None:
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else rank_distrib() % count
    check_gpu(gpu)
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def local_rank() -> int | None:
    """This rank's number on its host, if a launcher has said."""
    with suppress(RuntimeError):  # a group that the user made may come with half a set of variables
        if launch := detect():
            return launch.local_rank
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def setup_distrib(gpu: int | str | None = None, backend: str | None = None) -> int | None:
    """Join the launcher's world, on `gpu` or the local rank's, and return `gpu` as an int.

    torchrun, OpenMPI, MPICH, srun and SageMaker are recognised, and a group that exists is reused.
    `backend` defaults to NCCL with CUDA, else gloo. In a plain script this only selects the GPU.
    """
    gpu = None if gpu is None else int(gpu)
    if not dist.is_initialized() and (launch := detect()):
        device = choose_gpu(gpu)
        join(launch, meet(launch), backend or default_backend(device))
    elif gpu is not None:
        choose_gpu(gpu)
    return gpu


def default_backend(device: torch.device) -> str:
    """NCCL for GPUs, gloo otherwise."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def join(launch: Launch, store: dist.Store, backend: str) -> None:
    """Make the default process group."""
    if backend == "smddp":  # importing it registers the backend
        importlib.import_module("smdistributed.dataparallel.torch.torch_smddp")
    dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.size)
    atexit.unregister(teardown_distrib)
    atexit.register(teardown_distrib)


def teardown_distrib() -> None:
    """Leave the process group, if there is one."""
    if dist.is_initialized():
        dist.destroy_process_group()
    _calls.clear()


@contextmanager
def group_of_one(device: torch.device) -> Iterator[None]:
    """A default group that holds this process alone, for the length of a block."""
    unset = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, loopback_interface()))
    hook = sys.excepthook  # torch wraps it anew for each group
    try:
        dist.init_process_group(default_backend(device), store=dist.HashStore(), rank=0, world_size=1)
        yield
    finally:
        teardown_distrib()
        sys.excepthook = hook
        for name in unset:
            del os.environ[name]


def rank0_first(fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `fn` on rank 0, then on the other ranks, as for a download. Each rank gets its own result."""
    if not in_launch():
        return fn(*args, **kwargs)
    setup_distrib()
    with joined(torch.device("cpu"), shared_memory=False) as world:
        if world.rank == 0:
            result = fn(*args, **kwargs)
        world.barrier("rank 0 to go first")
        return result if world.rank == 0 else fn(*args, **kwargs)


def broadcast(value: T) -> T:
    """Rank 0's `value` on every rank, such as a run folder's name. Inside a fit, use `learn.world.broadcast`."""
    if not in_launch():
        return value
    setup_distrib()
    with joined(torch.device("cpu"), shared_memory=False) as world:
        return world.broadcast(value)


def once(name: str, moment: object, fn: Callable[[], object], timeout: float) -> None:
    """Run `fn` on rank 0 alone, and hold other ranks that call this until it has.

    Rank 0 waits for nobody, so the call may stand inside `if rank == 0` or outside it.
    Calls are paired within one `moment` of the work, so a lone call does not put later ones out of step.
    """
    store = default_store()
    occasion = f"learnlite/once/{GroupWorld.made}/{moment}/{name}"
    _calls[occasion] += 1
    key = f"{occasion}/{_calls[occasion]}"
    if dist.get_rank() == 0:
        outcome = "it was interrupted"
        try:
            fn()
            outcome = "done"
        except Exception as error:
            outcome = repr(error)
            raise
        finally:
            store.set(key, outcome)
        return
    deadline = time.monotonic() + timeout
    with suppress(dist.DistNetworkError):  # rank 0 has ended, and its store with it; its exit status says how
        while not store.check([key]):
            if time.monotonic() > deadline:
                raise RankFailure(f"Rank {dist.get_rank()} timed out after {timeout:g} s waiting for rank 0 to {name}.")
            time.sleep(0.002)
        if (outcome := store.get(key).decode()) != "done":
            raise RankFailure(f"Rank 0 failed to {name}: {outcome}")
