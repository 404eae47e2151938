"""The strategy whose gradients DDP's reducer exchanges.

The reducer is armed just before backward, not by the wrapper's forward. So any code may compute the
loss, any number of forward passes may come first, and no forward pass waits for another rank.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..base import torch_private as private
from ..base.swapping import swapped
from ..loop.managed import ManagedOptimizer
from ..loop.strategy import Role, Strategy, add_gradients
from .comm.buckets import Buckets, average_through_transport
from .comm.same_host import SameHost
from .comm.transport import DIRECT_BYTES
from .comm.world import GroupWorld
from .idle import without_trace
from .sameness import check_drift, named_weights, start_optimizers_equal
from .sliced import SlicedAdam, is_worthwhile
from .sync_bn import norms_to_sync
from .wrappers import Forwarding, unwrapped

if TYPE_CHECKING:
    from ..learner import Learner

BUFFER_OPTIONS = ("broadcast_buffers", "forward_sync_buffers")
NEEDLESS_OPTIONS = ("find_unused_parameters", "static_graph", "device_ids", "output_device", "init_sync")
DRIFT_CHECKS = (1, 64, 4096)
"""The updates of a sliced stretch before which the replicas are compared."""


class DistributedDataParallel(Forwarding, nn.parallel.DistributedDataParallel):
    """torch's wrapper, with a forward pass that communicates nothing."""

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not (private.is_compiled(self.module) and self.training):
            return self.module(*inputs, **kwargs)
        with private.inside_ddp_forward(self):
            return self.module(*inputs, **kwargs)


class DistributedStrategy(Strategy):
    """Keeps one wrapper per set of trainable parameters, and `learn.model` on the one in use."""

    world: GroupWorld

    def __init__(self, learn: "Learner", world: GroupWorld, options: dict[str, Any], sync_bn: bool) -> None:
        super().__init__(learn, world)
        self.norms = norms_to_sync(self.modules().items(), sync_bn)
        self.swaps = ExitStack()  # unwinds at train end
        self.shares_buffers = all(options.get(name) is not False for name in BUFFER_OPTIONS)
        self.options: dict[str, Any] = {"gradient_as_bucket_view": True, "process_group": world.device_group}
        self.options.update({k: v for k, v in options.items() if k not in BUFFER_OPTIONS + NEEDLESS_OPTIONS})
        self.may_overlap = not options.get("static_graph")
        self.wrappers: dict[tuple[bool, ...], DistributedDataParallel] = {}
        self.wrapper: DistributedDataParallel | None = None
        self.trainable: tuple[bool, ...] = ()
        self.description = ""
        self.weights: list[Tensor] = []  # the model's parameters, then those that only an optimizer holds
        self.outside: list[Tensor] = []  # the latter
        self.synced: list[Tensor] = []  # those that are trainable now
        self.sparse: set[Tensor] = set()
        self.uses_transport = False
        self.source = 0  # the rank whose buffers win
        self.has_trained = False
        self.role: Role = "full"  # in the latest backward pass
        self.can_slice = self.may_slice = False  # in this fit, and from the next update on
        self.sliced: SlicedAdam | None = None
        self.buckets = Buckets(world.transport)  # its flag says that a rank has unused parameters
        self.in_step = False  # the ranks have met after the latest backward pass, and none is idle
        self.buffer_owners: list[nn.Module] = []

    def bind_optimizers(self) -> None:
        start_optimizers_equal(self.learn, self.world)

    def check_replicas(self) -> None:
        check_drift(self.learn, self.world)

    def wrap(self) -> None:
        # Under reentrant checkpointing a parameter can get several gradients, and the reducer would send the first.
        self.swaps.enter_context(private.watching_reentrant_functions(lambda: setattr(self, "may_overlap", False)))
        own = list(self.model.parameters())
        self.weights = list(named_weights(self.learn).values())
        self.outside = self.weights[len(own) :]
        self.sparse = sparse_weights(self.model)
        # Over gloo, the reducer's own exchange is quicker for a large model, but in torch 2.6 takes no complex numbers.
        same_host = isinstance(self.world.transport, SameHost)
        small = sum(p.nbytes for p in own if p.requires_grad) <= DIRECT_BYTES
        wanted = same_host or small or any(p.is_complex() for p in own)
        self.uses_transport = wanted and self.world.device.type == "cpu" and not self.sparse
        self.can_slice = self.may_slice = self.uses_transport and same_host
        if self.shares_buffers and self.world.size > 1:
            others = (m for m in self.model.modules() if not isinstance(m, private.RunningNorm))
            self.buffer_owners = [m for m in others if private.persistent_buffers(m)]
        self.prepare_step()

    def unwrap(self) -> None:
        self._stop_slicing()
        for wrapper in self.wrappers.values():
            private.release_reducer(wrapper)
        self.wrappers, self.wrapper, self.trainable = {}, None, ()
        self.swaps.close()
        super().unwrap()

    def current_model(self) -> nn.Module:
        return unwrapped(self.learn.model)

    def prepare_step(self) -> str:
        trainable = tuple([p.requires_grad for p in self.weights])
        if trainable != self.trainable:
            self._rewrap(trainable)
        return self.description

    def may_skip_meeting(self) -> bool:
        # GPU ranks meet after backward in any case, and sum the weights of their losses on their devices.
        return self.in_step and self.world.keeps_numbers_on_device and not self.buffer_owners

    def name_meeting(self, event: str) -> str:
        if not self.world.keeps_numbers_on_device:
            return event
        # No meeting may come before the next backward pass, in which other layers on one rank would hang NCCL.
        return f"{event}, and trains the layers {zlib.crc32(bytes([p.requires_grad for p in self.weights])):08x}"

    def backward(self, loss: Tensor, role: Role, exchange: bool, anyone_idle: bool) -> None:
        self.note_source(role, anyone_idle)
        if exchange and self.may_slice:
            self._try_slicing()
        exchange = exchange and not self.sliced
        # The exchange can overlap backward only if an empty `grad` tells which parameters it did not reach.
        overlap = self.may_overlap and exchange and role == "full" and not anyone_idle
        overlap = overlap and all(p.grad is None for p in self.synced)
        # A rank that skips a head would send buckets and sums in another order.
        if self.norms or self.world.sums_gradients:
            overlap = False
        if overlap:
            self._arm()
        if loss.requires_grad:  # this rank's batch may reach only frozen layers
            self._add_gradients(loss, role)
        self.role = role
        if exchange:
            self._finish_exchange(overlap)

    def update(self, optimizer: ManagedOptimizer, closure: Callable[[], object] | None) -> None:
        if self.sliced:
            if self.sliced.updates in DRIFT_CHECKS:  # a sliced update would hide a change through `.data`
                self.check_replicas()
            optimizer.spare()
            if self.sliced.update():
                return
            self._stop_slicing()
            self._finish_exchange(overlap=False)
        super().update(optimizer, closure)

    def leave_training(self) -> None:
        self._stop_slicing()
        self.may_slice, self.in_step = self.can_slice, False
        super().leave_training()

    def note_source(self, role: Role, anyone_idle: bool) -> None:
        """Choose the rank whose buffers win after this step."""
        self.has_trained |= role != "absent"
        self.source = 0
        if anyone_idle and self.buffer_owners:
            self.source = self._first_rank(role != "absent", "the buffers")

    def keep_used_gradients(self, parameters: Sequence[Tensor], used: Sequence[bool], role: Role) -> None:
        """A parameter that no rank used has no gradient, so that the optimizer leaves it alone."""
        for p, is_used in zip(parameters, used):
            if not is_used:
                p.grad = None
        if not any(used) and self.world.any(role == "full"):
            raise RuntimeError("On no rank does the loss depend on a trainable parameter. Is it detached?")

    def share_buffers(self, statistics: bool) -> None:
        owners, source = self.buffer_owners, self.source
        if statistics and self.shares_buffers:
            owners = list(self.model.modules())
            source = self._first_rank(self.has_trained, "the end of the training pass")
        if owners:
            self.world.share([b for module in owners for b in private.persistent_buffers(module)], source)

    def uneven_step(self) -> AbstractContextManager[None]:
        self.in_step = False
        return without_trace(self.world, self.modules().values(), self.learn.state.n_items, self.norms)

    def _finish_exchange(self, overlap: bool) -> None:
        """After backward, average whatever gradients have not been yet."""
        if self.norms:  # a rank that still waits for a layer's gradient must get an error, not a bucket
            self.world.barrier("the end of backward")
        unused = [p for p in self.synced if p.grad is None]
        if not overlap:
            self._arm()
        self.buckets.flag = bool(unused)
        waiting = unused if overlap else self.synced  # the reducer waits to hear from every parameter
        if waiting:
            torch.autograd.backward(waiting, [self._zeros(p) for p in waiting])
        if self.buckets.error:
            raise self.buckets.error
        for p in self.outside:
            if p.grad is not None:
                p.grad = self.world.add(p.grad.flatten(), 1 / self.world.size).view_as(p)
        self._drop_unused(unused)
        self.in_step = True

    def _try_slicing(self) -> None:
        """It is tried once in each stretch of training."""
        assert self.wrapper is not None
        self.may_slice = False
        hooked = any(hook is not average_through_transport for hook, _ in private.comm_hooks(self.wrapper))
        if not self.world.any(hooked or not is_worthwhile(self.learn.current_run, self.synced)):
            sliced = SlicedAdam(self.learn.opt, self.world)
            self.sliced = sliced if sliced.start() else None

    def _stop_slicing(self) -> None:
        sliced, self.sliced = self.sliced, None
        if sliced:
            sliced.release()

    def _add_gradients(self, loss: Tensor, role: Role) -> None:
        if role == "full" or (role == "weightless" and self.norms):  # shared statistics reach other ranks' losses
            add_gradients(loss, "full", self.synced)
            return
        with swapped(self.world, "standing_in", self.learn.state.stand_in):  # checkpointed layers run again
            add_gradients(loss, role, self.synced)

    def _rewrap(self, trainable: tuple[bool, ...]) -> None:
        """DDP syncs what was trainable when it was built. Alternating optimizers find their wrappers kept."""
        self._stop_slicing()
        self.trainable, self.synced = trainable, [p for p in self.weights if p.requires_grad]
        self.description = describe_step(trainable)
        wrapper = self.wrappers.pop(trainable, None)
        if wrapper is None:
            if not any(p.requires_grad for p in self.model.parameters()):
                raise ValueError("Every parameter of the model is frozen. Unfreeze some, e.g. with learn.unfreeze().")
            if len(self.wrappers) >= len(self.learn.opts):
                private.release_reducer(self.wrappers.pop(next(iter(self.wrappers))))
            wrapper = private.wrap_alone(DistributedDataParallel, self.model, **self.options)
            if self.wrapper is not None:
                for hook, state in private.comm_hooks(self.wrapper):
                    wrapper.register_comm_hook(state, hook)
        self.wrapper = self.wrappers[trainable] = wrapper
        if self.current_model() is self.model:
            self.learn.model = wrapper
        wrapper.training = self.model.training

    def _first_rank(self, eligible: bool, what: str) -> int:
        """Whose buffers win: rank 0's, unless it had no batch."""
        ranks = self.world.gather(eligible, what)
        return ranks.index(True) if True in ranks else 0

    def _arm(self) -> None:
        assert self.wrapper is not None
        self.world.waiting_for = "the gradients"
        self.buckets.flag, self.buckets.any_flag = False, None
        # Registered late, so that a callback may bring a hook of its own.
        if self.uses_transport and not private.comm_hooks(self.wrapper):
            self.wrapper.register_comm_hook(self.buckets, average_through_transport)
        private.arm_reducer(self.wrapper)

    def _zeros(self, p: Tensor) -> Tensor:
        if p not in self.sparse:
            return p.new_zeros(()).expand_as(p)
        rows = torch.empty(1, 0, dtype=torch.int64, device=p.device)
        return torch.sparse_coo_tensor(rows, p.new_empty(0, *p.shape[1:]), p.shape, check_invariants=False)

    def _drop_unused(self, unused: list[Tensor]) -> None:
        """The reducer has given these zeros. Ranks compare what they used only if one of them has any."""
        anyone_has_unused = self.buckets.any_flag
        if anyone_has_unused is None or self.outside:
            anyone_has_unused = bool(self.world.union(bool(unused), f"the gradients of {self.description}"))
        if anyone_has_unused:
            idle = set(unused)
            used = self.world.any_of([p not in idle for p in self.synced], "the gradients")
            self.keep_used_gradients(self.synced, used, self.role)


def describe_step(trainable: Sequence[bool]) -> str:
    """Name a backward pass so that ranks which train different layers disagree."""
    return f"a step that trains {sum(trainable)} tensors (set {zlib.crc32(bytes(trainable)):08x})"


def sparse_weights(model: nn.Module) -> set[Tensor]:
    """The embedding tables whose gradients are sparse."""
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}
