"""`DistributedTrainer`: swaps in the world, the wrapper and the shards."""

import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from fastcore.basics import listify

from ..base.device import check_gpu
from ..base.output import say
from ..base.torch_private import DDP_OPTIONS
from ..data.shard import Shard
from ..loop.callback import Callback, LearnerCallback
from ..loop.events import suggest
from ..loop.state import Kind, State
from ..loop.strategy import Strategy
from .comm.world import DEFAULT_TIMEOUT, joined
from .ddp import DistributedStrategy
from .launch import group
from .launch.launchers import detect
from .launch.rendezvous import meet
from .launch.threads import shared_cores
from .sameness import start_equal
from .sync_bn import synchronised

if TYPE_CHECKING:
    from ..learner import Learner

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
    changes_training = False
    _raises_flags = False

    def strategy(self, state: State) -> AbstractContextManager[Strategy]:
        """The strategy for a run that starts from `state`, with all that it holds."""
        raise NotImplementedError

    def on_train_begin(self, **_: object) -> None:
        self.learn.current_run.strategy.wrap()

    def on_train_end(self, **_: Any) -> None:
        self.learn.current_run.strategy.unwrap()


def trainer_among(callbacks: Sequence[Callback]) -> Trainer | None:
    """The one trainer, if there is one."""
    trainers = [each for each in callbacks if isinstance(each, Trainer)]
    if len(trainers) > 1:
        raise ValueError(
            "There are two trainers among the callbacks. Use to_distributed or to_parallel, which replace each other."
        )
    return trainers[0] if trainers else None


class DistributedTrainer(Trainer):
    """During a fit, `learn.model` is a `DistributedDataParallel` and the loaders are this rank's shards.

    `Learner.to_distributed` adds one, and describes the arguments.
    """

    def __init__(
        self,
        learn: "Learner",
        cuda_id: GpuIds = None,
        *,
        nprocs: int | None = None,
        sync_bn: bool = False,
        shared_memory: bool = True,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **ddp_kwargs: Any,
    ) -> None:
        gpus = listed_gpus(cuda_id)
        if nprocs is not None and (not isinstance(nprocs, int) or nprocs < 1 or (gpus and len(gpus) != nprocs)):
            raise ValueError(f"nprocs must be 1 or more, and the number of GPU ids if both are given; got {nprocs!r}.")
        for name in ddp_kwargs.keys() - DDP_OPTIONS.keys():
            known = ["nprocs", "sync_bn", "shared_memory", "timeout", "cache_dir", *DDP_OPTIONS]
            raise TypeError(f"Neither to_distributed nor DDP has an option {name!r}. {suggest(name, known)}")
        self.on_gpu = torch.cuda.is_available() and (bool(gpus) or learn.device.type == "cuda")
        if not group.in_launch():  # a launcher may show each rank other GPUs
            for gpu in gpus:
                check_gpu(gpu)
            if self.on_gpu and nprocs and not gpus:
                check_gpu(nprocs - 1)
        if gpus and not self.on_gpu and group.rank_distrib() == 0:
            warnings.warn("CUDA is not available, so the GPU ids stand for CPU ranks over gloo.", stacklevel=3)
        super().__init__(learn)
        self.cuda_id, self.gpus, self.nprocs = cuda_id, gpus, nprocs
        if nprocs is None and hasattr(cuda_id, "__len__"):  # a list asks for ranks, and an int for this process's GPU
            self.nprocs = len(gpus)
        self.sync_bn, self.shared_memory, self.ddp_kwargs = sync_bn, shared_memory, ddp_kwargs
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)

    def ranks_to_start(self) -> list[int | None]:
        """The GPU (None for the CPU) of each rank to start. Empty if the work runs in this process."""
        if group.in_launch():
            return []
        if self.nprocs:
            count = self.nprocs
        elif self.on_gpu and not self.gpus and torch.cuda.device_count() > 1:
            count = torch.cuda.device_count()
        else:
            return []
        return list(self.gpus or range(count)) if self.on_gpu else [None] * count

    def join(self) -> torch.device:
        """Select this rank's device, and join the launcher's group if there is one."""
        device = group.choose_gpu(self._own_gpu()) if self.on_gpu else torch.device("cpu")
        if not dist.is_initialized() and (launch := detect()):
            group.join(launch, meet(launch), group.default_backend(device))
        return device

    @contextmanager
    def strategy(self, state: State) -> Iterator[Strategy]:
        learn, fitting = self.learn, state.kind is Kind.FIT
        learn.device = self.join()  # where the model stays afterwards
        with ExitStack() as stack:
            if not dist.is_initialized():
                stack.enter_context(group.group_of_one(learn.device))
                if fitting and self.gpus:
                    say(
                        f"Training as one rank, on {learn.device}. "
                        "For more, pass a list of GPU ids or nprocs, or use torchrun."
                    )
            world = stack.enter_context(joined(learn.device, self.shared_memory, self.timeout))
            if fitting and world.rank == 0 and self.nprocs not in (None, world.size, len(world.neighbours)):
                say(
                    f"Joining the launcher's {world.size} rank(s), not the {self.nprocs} that to_distributed asked for."
                )
            stack.enter_context(shared_cores(world))
            strategy = DistributedStrategy(learn, world, self.ddp_kwargs, self.sync_bn)
            strategy.place()
            world.require_same({"the number of epochs": state.n_epochs}, "Call fit alike on every rank.")
            start_equal(learn, world, strategy.shares_buffers)
            stack.enter_context(synchronised(strategy.norms, learn))
            yield strategy

    def on_train_begin(self, **_: object) -> None:
        super().on_train_begin()
        data, loaders = self.learn.data, self.learn.current_run.loaders
        data.train_dl, data.valid_dl = loaders.train, loaders.valid

    def on_epoch_end(self, **_: object) -> None:
        self.learn.current_run.strategy.check_replicas()

    def on_train_end(self, exception: BaseException | None = None, **_: object) -> None:
        data = self.learn.data
        # A loader that a callback has put there since is no shard, and stays.
        if isinstance(data.train_dl, Shard):
            data.train_dl = data.train_dl.source
        if isinstance(data.valid_dl, Shard):
            data.valid_dl = data.valid_dl.source
        super().on_train_end()
        if exception is None:
            self.learn.current_run.strategy.check_replicas()

    def _own_gpu(self) -> int | None:
        """The GPU that was asked for on behalf of this rank, if any."""
        if self.nprocs == 1 and group.num_distrib() > 1:  # a list of one cannot serve the launcher's ranks
            return None
        if len(self.gpus) == 1:
            return self.gpus[0]
        place = group.local_rank() or 0
        return self.gpus[place] if place < len(self.gpus) else None
