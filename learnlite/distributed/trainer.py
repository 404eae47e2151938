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
from torch import nn

from ..base import device as devices
from ..base.output import say
from ..base.torch_private import DDP_OPTIONS
from ..base.world import World
from ..data.shard import unsharded
from ..loop.callback import Callback, LearnerCallback
from ..loop.events import suggest
from ..loop.state import Kind, State
from ..loop.strategy import Strategy
from .comm.world import DEFAULT_TIMEOUT, GroupWorld
from .ddp import BUFFER_OPTIONS, NEEDLESS_OPTIONS, DistributedStrategy
from .launch import group
from .launch.launchers import has_groups, require_groups
from .launch.placement import agree_on_gpu, select_likely_gpu
from .launch.threads import shared_cores
from .sameness import start_equal
from .sync_bn import synchronised

if TYPE_CHECKING:
    from ..learner import Learner

GpuIds = int | Sequence[int] | None
Sharding = bool | type[nn.Module] | Sequence[type[nn.Module]]
SHARDS_FROM = "2.13"
"""The first torch whose FSDP takes parameters that some ranks leave unused, and can go on after an error."""


def listed_gpus(ids: GpuIds) -> list[int]:
    """GPU ids as a list, checked for their form."""
    listed = listify(ids)
    if (ids is not None and not listed) or not all(hasattr(each, "__index__") for each in listed):
        raise ValueError(f"GPU ids are a whole number or a list of them, such as [0, 1]; got {ids!r}.")
    return [operator.index(each) for each in listed]


def _unit_classes(shard: Sharding, ddp_kwargs: dict[str, Any]) -> list[type[nn.Module]]:
    """The classes that `shard` names, after a check that it can work. With none, learnlite chooses the units."""
    classes = [] if shard is True else listify(shard)
    if shard is not True and not (classes and all(isinstance(c, type) and issubclass(c, nn.Module) for c in classes)):
        raise TypeError(f"shard is True, False or a list of module classes, such as [Block]; got {shard!r}.")
    if torch.__version__ < f"{SHARDS_FROM}.0a0":
        raise RuntimeError(f"shard needs torch {SHARDS_FROM} or later, and this is {torch.__version__}. Upgrade torch.")
    for name in ddp_kwargs.keys() - {*BUFFER_OPTIONS, *NEEDLESS_OPTIONS}:
        raise TypeError(f"{name} is an option of DDP, which a sharded model does not use. Leave it out.")
    return classes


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
    """During a fit, `learn.model` is a `DistributedDataParallel` and the loaders give this rank's batches.

    `Learner.to_distributed` adds one, and describes the arguments.
    """

    def __init__(
        self,
        learn: "Learner",
        cuda_id: GpuIds = None,
        *,
        nprocs: int | None = None,
        shard: Sharding = False,
        sync_bn: bool = False,
        shared_memory: bool = True,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **ddp_kwargs: Any,
    ) -> None:
        gpus = listed_gpus(cuda_id)
        if nprocs is not None and (not isinstance(nprocs, int) or nprocs < 1 or (gpus and len(gpus) != nprocs)):
            raise ValueError(f"nprocs must be 1 or more, and the number of GPU ids if both are given; got {nprocs!r}.")
        for name in ddp_kwargs.keys() - DDP_OPTIONS.keys():
            known = ["nprocs", "shard", "sync_bn", "shared_memory", "timeout", "cache_dir", *DDP_OPTIONS]
            raise TypeError(f"Neither to_distributed nor DDP has an option {name!r}. {suggest(name, known)}")
        self.unit_classes = None if shard is False else _unit_classes(shard, ddp_kwargs)
        self.on_gpu = devices.gpu_count() > 0 and (bool(gpus) or devices.is_gpu(learn.device))
        if not group.in_launch():  # a launcher may show each rank other GPUs
            for gpu in gpus:
                devices.check_gpu(gpu)
            if self.on_gpu and nprocs and not gpus:
                devices.check_gpu(nprocs - 1)
        if gpus and not self.on_gpu and group.rank_distrib() == 0:
            warnings.warn("CUDA is not available, so the GPU ids stand for CPU ranks over gloo.", stacklevel=3)
        super().__init__(learn)
        self.cuda_id, self.gpus, self.nprocs = cuda_id, gpus, nprocs
        if nprocs is None and hasattr(cuda_id, "__len__"):  # a list asks for ranks, and an int for this process's GPU
            self.nprocs = len(gpus)
        self.sync_bn, self.shared_memory, self.ddp_kwargs = sync_bn, shared_memory, ddp_kwargs
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
        self.current_before = devices.current_gpu()
        if self.ranks_to_start() or group.num_distrib() > 1:
            require_groups()
        if self.on_gpu and not self.ranks_to_start():  # a `.cuda()` from here on must mean this rank's GPU
            select_likely_gpu(self._own_gpu(), learn.device)

    def ranks_to_start(self) -> list[int | None]:
        """The GPU (None for the CPU) of each rank to start. Empty if the work runs in this process."""
        if group.in_launch() or (self.nprocs == 1 and not has_groups()):
            return []
        if self.nprocs:
            count = self.nprocs
        elif self.on_gpu and not self.gpus and devices.gpu_count() > 1:
            count = devices.gpu_count()
        else:
            return []
        if not self.on_gpu:
            return [None] * count
        return list(self.gpus or devices.gpu_ids_from(self.learn.device, count))

    def join(self) -> None:
        """Join the launcher's group, if there is one."""
        group.join_launcher(self._backend())

    @contextmanager
    def strategy(self, state: State) -> Iterator[Strategy]:
        learn, fitting = self.learn, state.kind is Kind.FIT
        lone_device = not self.on_gpu and devices.is_lone_accelerator(learn.device)
        if group.num_distrib() < 2 and (lone_device or not has_groups()):  # no group can serve it, and none is needed
            if self.on_gpu and self.gpus:
                learn.device = group.choose_gpu(self.gpus[0])
            yield Strategy(learn, World(learn.device))
            return
        self.join()
        with ExitStack() as stack:
            if lone_device:  # several ranks can only share the CPU, so the model visits it
                stack.callback(self._return_to, learn.device)
            alone = not dist.is_initialized()
            if alone:
                stack.enter_context(group.group_of_one(self._backend()))
            world = stack.enter_context(group.open_world(self.shared_memory, self.timeout))
            learn.device = self._choose_device(world)  # where the model stays afterwards
            world.use(learn.device)
            if fitting and alone and self.gpus:
                say(
                    f"Training as one rank, on {learn.device}. "
                    "For more, pass a list of GPU ids or nprocs, or use torchrun."
                )
            if fitting and world.rank == 0 and self.nprocs not in (None, world.size, len(world.neighbours)):
                say(
                    f"Joining the launcher's {world.size} rank(s), not the {self.nprocs} that to_distributed asked for."
                )
            stack.enter_context(shared_cores(world))
            strategy = self._new_strategy(world)
            strategy.place()
            lengths = {"the number of epochs": state.n_epochs, "steps": state.n_steps}
            world.require_same({**lengths, "validate_every": state.validate_every}, "Call fit alike on every rank.")
            start_equal(learn, world, strategy.shares_buffers)
            stack.enter_context(synchronised(strategy.norms, learn))
            yield strategy

    def on_train_begin(self, **_: object) -> None:
        super().on_train_begin()
        data, loaders = self.learn.data, self.learn.current_run.loaders
        data.train_dl, data.valid_dls = loaders.train, loaders.valid

    def on_report(self, **_: object) -> None:
        self.learn.current_run.strategy.check_replicas()

    def on_train_end(self, exception: BaseException | None = None, **_: object) -> None:
        data = self.learn.data
        data.train_dl = unsharded(data.train_dl)
        data.valid_dls = {name: unsharded(loader) for name, loader in data.valid_dls.items()}
        super().on_train_end()
        if exception is None:
            self.learn.current_run.strategy.check_replicas()

    def _new_strategy(self, world: GroupWorld) -> DistributedStrategy:
        world.require_same({"shard": repr(self.unit_classes)}, "Call to_distributed alike on every rank.")
        if self.unit_classes is None or world.size == 1:
            return DistributedStrategy(self.learn, world, self.ddp_kwargs, self.sync_bn)
        from .sharded.strategy import ShardedStrategy  # an older torch lacks what it imports

        return ShardedStrategy(self.learn, world, self.ddp_kwargs, self.sync_bn, self.unit_classes)

    def _backend(self) -> str:
        return group.default_backend(devices.gpu(0) if self.on_gpu else devices.CPU)

    def _choose_device(self, world: GroupWorld) -> torch.device:
        if not self.on_gpu:
            return devices.CPU
        agreed, own = agree_on_gpu(world, self.learn.device, self.current_before), self._own_gpu()
        return group.choose_gpu(agreed if own is None else own)

    def _return_to(self, device: torch.device) -> None:
        self.learn.device = device
        Strategy(self.learn, World(device)).place()

    def _own_gpu(self) -> int | None:
        """The GPU that was asked for on behalf of this rank, if any."""
        if self.nprocs == 1 and group.num_distrib() > 1:  # a list of one cannot serve the launcher's ranks
            return None
        if len(self.gpus) == 1:
            return self.gpus[0]
        place = group.local_rank() or 0
        return self.gpus[place] if place < len(self.gpus) else None
