"""The default process group: joining it, leaving it, and simple coordination outside a fit."""

import atexit
import faulthandler
import importlib
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...base import device as devices
from ...base.torch_private import abort_backend, default_store
from ..comm.device_link import DeviceLink
from ..comm.world import DEFAULT_TIMEOUT, GroupWorld, RankFailure, joined
from .interfaces import choose_interface
from .launchers import Launch, detect, has_groups, loopback_interface, require_groups
from .rendezvous import meet

T = TypeVar("T")
ABORT_SECONDS = 20
"""How long a failed rank tries to leave its group in good order before it just ends."""

asked_gpu: int | None = None
"""What `setup_distrib` was given."""
_calls: Counter[str] = Counter()
_routed: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the default groups for which gloo has its interface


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
    """Make `gpu`, or else the local rank's, the current GPU. Without GPUs, this is the CPU."""
    count = devices.gpu_count()
    if not count:
        return devices.CPU
    if count == 1 and in_launch():  # the launcher has chosen for this rank
        gpu = 0
    elif gpu is None:
        gpu = local_gpu()
    devices.check_gpu(gpu)
    devices.select(devices.gpu(gpu))
    return devices.gpu(gpu)


def local_gpu() -> int:
    """The id of this rank's GPU where the program names none. There may be no such GPU."""
    if (place := local_rank()) is not None:
        return place
    current = devices.current_gpu()
    return current.index if current and current.index else rank_distrib() % devices.gpu_count()


def local_rank() -> int | None:
    """This rank's number on its host, if a launcher has said."""
    with suppress(RuntimeError):  # a group that the user made may come with half a set of variables
        if launch := detect():
            return launch.local_rank
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def setup_distrib(gpu: int | str | None = None, backend: str | None = None) -> int | None:
    """Join the launcher's world, on `gpu` or the local rank's, and return `gpu` as an int.

    torchrun, OpenMPI, MPICH, Cray's mpiexec, srun and SageMaker are recognised, and a group that exists is reused.
    `backend` defaults to the GPUs' own, such as NCCL, else gloo. In a plain script this only selects the GPU.
    """
    global asked_gpu
    gpu = None if gpu is None else int(gpu)
    if not dist.is_initialized() and detect():
        device = choose_gpu(gpu)
        join_launcher(backend or default_backend(device))
    elif gpu is not None:
        choose_gpu(gpu)
    if gpu is not None:
        asked_gpu = gpu
    return gpu


def default_backend(device: torch.device) -> str:
    """The device's own, such as NCCL, or else gloo."""
    return devices.own_backend(device) or "gloo"


def join_launcher(backend: str) -> None:
    """Make the default process group, if there is a launcher and no group yet."""
    if num_distrib() > 1:
        require_groups()
    if not dist.is_initialized() and (launch := detect()) and has_groups():
        join(launch, meet(launch), backend)


def join(launch: Launch, store: dist.Store, backend: str) -> None:
    """Make the default process group."""
    if backend == "smddp":  # importing it registers the backend
        try:
            importlib.import_module("smdistributed.dataparallel.torch.torch_smddp")
        except ImportError as error:
            raise RuntimeError(
                f"The backend smddp cannot be loaded: {error}. Its release 2.5 is built for torch 2.4, and learnlite "
                "needs 2.6 or newer. Leave the backend out, to use NCCL."
            ) from error
    timeout = timedelta(seconds=DEFAULT_TIMEOUT)  # NCCL's own default is shorter than gloo's
    dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.size, timeout=timeout)
    _routed.add(dist.group.WORLD)
    atexit.unregister(_leave_at_exit)
    atexit.register(_leave_at_exit)


def open_world(shared_memory: bool, timeout: float = DEFAULT_TIMEOUT) -> AbstractContextManager[GroupWorld]:
    """The default group's world, on the CPU until it is told to use a device. All ranks call this together."""
    if dist.group.WORLD not in _routed:  # the user's own group may be NCCL's, which needs no help to find its way
        _routed.add(dist.group.WORLD)
        choose_interface(default_store(), dist.get_rank(), dist.get_world_size(), os.environ.get("MASTER_ADDR"))
    return joined(devices.CPU, shared_memory, timeout)


def teardown_distrib() -> None:
    """Leave the process group, if there is one."""
    if dist.is_initialized():
        dist.destroy_process_group()
    _calls.clear()


def _leave_at_exit() -> None:
    """Leaving NCCL waits for the other ranks. After an error they may wait for this one, and the launcher for all."""
    failed = hasattr(sys, "last_value") or DeviceLink.failed_last
    if not (failed and dist.is_initialized() and (device := devices.current_gpu())):
        teardown_distrib()
        return
    faulthandler.dump_traceback_later(ABORT_SECONDS, exit=True, file=2)
    try:
        abort_backend(dist.group.WORLD, device)
        DeviceLink.abort_kept(device)
        teardown_distrib()
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def group_of_one(backend: str) -> Iterator[None]:
    """A default group that holds this process alone, for the length of a block."""
    unset = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, loopback_interface()))
    hook = sys.excepthook  # torch wraps it anew for each group
    try:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        _routed.add(dist.group.WORLD)
        yield
    finally:
        teardown_distrib()
        sys.excepthook = hook
        for name in unset:
            del os.environ[name]


def rank0_first(fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `fn` on rank 0, then on the other ranks, as for a download. Each rank gets its own result."""
    setup_distrib()
    if not dist.is_initialized():
        return fn(*args, **kwargs)
    with open_world(shared_memory=False) as world:
        if world.rank == 0:
            result = fn(*args, **kwargs)
        world.barrier("rank 0 to go first")
        return result if world.rank == 0 else fn(*args, **kwargs)


def broadcast(value: T) -> T:
    """Rank 0's `value` on every rank, such as a run folder's name. Inside a fit, use `learn.world.broadcast`."""
    setup_distrib()
    if not dist.is_initialized():
        return value
    with open_world(shared_memory=False) as world:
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
