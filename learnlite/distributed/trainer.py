"""`DistributedTrainer`: swaps in the world, the wrapper and the shards."""

import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from fastcore.basics import listify
from torch import nn

from ..base.device import check_gpu
from ..base.torch_private import DDP_OPTIONS, BatchNorm
from ..data.shard import Shard
from ..loop.callback import LearnerCallback, suggest
from ..loop.job import Job, swapped
from .comm.world import DEFAULT_TIMEOUT, joined
from .ddp import DistributedReplica
from .launch import group
from .launch.launchers import detect
from .launch.rendezvous import meet
from .launch.threads import shared_cores
from .sameness import check_drift, start_equal

GpuIds = int | Sequence[int] | None


def listed_gpus(ids: GpuIds) -> list[int]:
    """GPU ids as a list, checked for their form."""
    listed = listify(ids)
    if (ids is not None and not listed) or not all(hasattr(each, "__index__") for each in listed):
        raise ValueError(f"GPU ids are a whole number or a list of them, such as [0, 1]; got {ids!r}.")
    return [operator.index(each) for each in listed]


class Trainer(LearnerCallback):
    """A callback that decides on which devices the work runs. A fit has one at most."""

    _order = -20
    _raises_flags = False
    learn: Job


class DistributedTrainer(Trainer):
    """During a fit, `learn.model` is a `DistributedDataParallel` and the loaders are this rank's shards.

    `Learner.to_distributed` adds one, and describes the arguments.
    """

    def __init__(
        self,
        learn: Job,
        cuda_id: GpuIds = None,
        *,
        nprocs: int | None = None,
        sync_bn: bool = False,
        shared_memory: bool = True,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **ddp_kwargs: Any,
    ) -> None:
        gpus, many = listed_gpus(cuda_id), hasattr(cuda_id, "__len__")
        if nprocs is not None and (not isinstance(nprocs, int) or nprocs < 1 or (gpus and len(gpus) != nprocs)):
            raise ValueError(f"nprocs must be 1 or more, and the number of GPU ids if both are given; got {nprocs!r}.")
        for name in ddp_kwargs.keys() - DDP_OPTIONS.keys():
            known = ["nprocs", "sync_bn", "shared_memory", "timeout", "cache_dir", *DDP_OPTIONS]
            raise TypeError(f"Neither to_distributed nor DDP has an option {name!r}. {suggest(name, known)}")
        self.on_gpu = torch.cuda.is_available() and (bool(gpus) or learn.device.type == "cuda")
        for gpu in () if group.in_launch() else gpus or range(nprocs or 0) if self.on_gpu else gpus:
            check_gpu(gpu)
        if gpus and not self.on_gpu and group.rank_distrib() == 0:
            warnings.warn("CUDA is not available, so the GPU ids stand for CPU ranks over gloo.", stacklevel=3)
        super().__init__(learn)
        self.cuda_id, self.gpus, self.nprocs = cuda_id, gpus, nprocs or (len(gpus) if many else None)
        self.sync_bn, self.shared_memory, self.ddp_kwargs = sync_bn, shared_memory, ddp_kwargs
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
        self._swaps: ExitStack | None = None

    def ranks_to_start(self) -> list[int | None]:
        """The GPU (None for the CPU) of each rank to start. Empty if the work runs in this process."""
        if group.in_launch():
            return []
        count = self.nprocs or (torch.cuda.device_count() if self.on_gpu and not self.gpus else 1)
        if count == 1 and not self.nprocs:
            return []
        return list(self.gpus or range(count)) if self.on_gpu else [None] * count

    def join(self) -> torch.device:
        """Select this rank's device, and join the launcher's group if there is one."""
        place = (group.local_rank() or 0) if len(self.gpus) > 1 else 0
        listed = self.gpus[place] if place < len(self.gpus) and (self.nprocs != 1 or group.num_distrib() < 2) else None
        device = group.choose_gpu(listed) if self.on_gpu else torch.device("cpu")
        if not dist.is_initialized() and (launch := detect()):
            group.join(launch, meet(launch), group.default_backend(device))
        return device

    @contextmanager
    def around(self, fitting: bool) -> Iterator[None]:
        learn, device = self.learn, self.join()
        with ExitStack() as stack:
            if not dist.is_initialized():
                stack.enter_context(group.group_of_one(device))
                if fitting and self.gpus:
                    print(
                        f"Training as one rank, on {device}. "
                        "For more, pass a list of GPU ids or nprocs, or use torchrun."
                    )
            world = stack.enter_context(joined(device, self.shared_memory, self.timeout))
            if fitting and world.rank == 0 and self.nprocs not in (None, world.size, len(world.neighbours)):
                print(
                    f"Joining the launcher's {world.size} rank(s), not the {self.nprocs} that to_distributed asked for."
                )
            stack.enter_context(shared_cores(world))
            learn.world.device = device  # where the model stays afterwards
            self._replica = DistributedReplica(learn, world, self.ddp_kwargs)
            stack.enter_context(swapped(learn, world=world, replica=self._replica))
            stack.enter_context(swapped(self, _swaps=stack.enter_context(ExitStack())))
            stack.callback(delattr, self, "_replica")
            learn.place()
            world.require_same({"the number of epochs": learn.state.n_epochs}, "Call fit alike on every rank.")
            start_equal(learn, world, self._replica.shares_buffers)
            yield

    def on_train_begin(self, **_: object) -> None:
        assert self._swaps is not None
        learn, data = self.learn, self.learn.data
        if self.sync_bn and learn.device.type == "cuda":
            self._swaps.enter_context(synchronised_norms(learn.bare_model))
        elif self.sync_bn and learn.world.rank == 0:
            warnings.warn("sync_bn needs CUDA; on the CPU, each rank normalises by its own batch.", stacklevel=2)
        self._swaps.callback(self._replica.unwrap)
        self._replica.wrap()
        for name, train in ("train_dl", True), ("valid_dl", False):
            if getattr(data, name) is not None:
                setattr(data, name, learn.shard(train))
                self._swaps.callback(_unshard, data, name)

    def on_epoch_end(self, **_: object) -> None:
        check_drift(self.learn, self._replica.world)

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        assert self._swaps is not None
        self._swaps.close()
        if exception is None:
            check_drift(self.learn, self._replica.world)


def _unshard(data: Any, name: str) -> None:
    if isinstance(loader := getattr(data, name), Shard):
        setattr(data, name, loader.source)


@contextmanager
def synchronised_norms(model: nn.Module) -> Iterator[None]:
    """Replace each BatchNorm by a SyncBatchNorm on the same tensors, for the length of a block."""
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, BatchNorm)
    ]
    try:
        for parent, name, norm in places:
            setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(norm))
        yield
    finally:
        for parent, name, norm in places:
            setattr(parent, name, norm.train(getattr(parent, name).training))
